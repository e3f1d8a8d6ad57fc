"""`failing_together`: a member that fails in mid-step does not leave the others waiting.

In a step, members wait for each other in Megatron's own collectives, where none can vote. A member
that fails there leaves its error in the store and aborts the collection's groups. That wakes the
others, who quote the error. If there is none, a roll call finds out who is lost.
"""

import contextlib
import re
import threading
import traceback
import zlib
from collections.abc import Iterator, Sequence
from time import monotonic

import attrs
import torch
import torch.distributed as dist
from torch.distributed import ProcessGroup

from pgkit.collections.backends import backend_of, is_fake, is_nccl
from pgkit.collections.borrowing import groups_by_name
from pgkit.collections.collection import ProcessGroupCollection, members_of, state_of
from pgkit.collections.collective import Collective, is_verdict_of
from pgkit.collections.members import Members
from pgkit.errors import absence_error, is_absence
from pgkit.meeting.board import Board
from pgkit.upstream.torch.aborting import abort_groups

_SECONDS_FOR_ALL_TO_FAIL = 2.0
_SECONDS_BETWEEN_LOOKS = 1.0
_MAX_ERROR_LENGTH = 2000
_ALL_FAILED_ALIKE = "-"
# gloo and nccl2 raise plain RuntimeErrors. Those of gloo name the source file that they come from.
_TRANSPORT = re.compile(
    r"gloo/\S+\.(cc|h):\d|Gloo connect|caused pair closure"
    r"|NCCL (error|communicator|timeout|operation|\w+ failed)"
)
_MISUSE = re.compile(r"ncclInvalid(Usage|Argument)|NCCL.*invalid (usage|argument)")


def is_from_waiting(error: BaseException | None) -> bool:
    """Whether a collective, the store or a meeting of members failed, however it was wrapped."""
    if error is None or _MISUSE.search(str(error)):
        return False
    if isinstance(error, dist.DistError) or is_absence(error):
        return True
    if isinstance(error, RuntimeError) and _TRANSPORT.search(str(error)):
        return True
    return is_from_waiting(error.__cause__)


def describe(error: BaseException | None) -> str | None:
    return None if error is None else f"{type(error).__name__}: {error}"[:_MAX_ERROR_LENGTH]


@attrs.define
class Work:
    """`is_torn` is set while a failure would leave members' weights at different steps."""

    is_torn: bool

    @property
    def advice(self) -> str:
        if self.is_torn:
            return (
                "The ranks' weights may be of different steps. Close the collection, create "
                "another, and load the last checkpoint."
            )
        return (
            "The collection can run no further step. If all members live, they can still save a "
            "checkpoint, and load it on a new collection."
        )


@attrs.frozen
class _Groups:
    """All those in which this rank can wait for one of `members`."""

    members: Members
    own: Sequence[ProcessGroupCollection]

    def abort(self) -> None:
        held = [g for each in self.own for g in groups_by_name(state_of(each).roles).values()]
        held += [group for members in self._all_members() for group in members.step_groups()]
        abort_groups({g for g in held if isinstance(g, ProcessGroup) and g.size() > 1})

    def give_up(self, why: str, *, is_torn: bool) -> None:
        for members in self._all_members():
            members.give_up(why, is_torn=is_torn)

    def _all_members(self) -> set[Members]:
        return {self.members, *map(members_of, self.own)}


def failing_together(
    groups: ProcessGroupCollection, name: str, *, is_torn: bool = False
) -> contextlib.AbstractContextManager[Work]:
    """If the block raises on one member, or one dies in it, all raise. It costs one all-reduce.

    `name` completes "Rank 3 failed to ...". The groups stay usable only if all fail at one line.
    """
    return failing_among(members_of(groups), [groups], name, is_torn=is_torn)


@contextlib.contextmanager
def failing_among(
    members: Members, held: Sequence[ProcessGroupCollection], name: str, *, is_torn: bool
) -> Iterator[Work]:
    """The same for the `members` of several collections, of which this rank has `held`."""
    work, groups = Work(is_torn), _Groups(members, held)
    if len(members.ranks) == 1 or members.is_watched or is_fake(backend_of()):
        yield work
        return
    members.require_not_aborted()
    whole, size, started = members.group(), len(members.ranks), monotonic()
    board = Board(whole.get_group_store(), f"failure {members.failures}")
    try:
        with _watching(board, groups) if is_nccl(backend_of(whole)) else contextlib.nullcontext():
            yield work
            ended = torch.zeros(1, device=members.device)
            dist.all_reduce(ended, dist.ReduceOp.SUM, whole)
            ended.item()
    except BaseException as error:  # a rank may also catch SystemExit or Ctrl-C, and live on
        if is_verdict_of(members, error):
            raise
        members.failures += 1
        if is_from_waiting(error):
            groups.abort()
            cause = _posted_cause(board) or _who_is_lost(members, name, error, started)
            groups.give_up(f"{cause} {work.advice}", is_torn=work.is_torn)
            raise absence_error(f"{cause} {work.advice}") from error
        own = f"Rank {dist.get_rank()} failed to {name} ({describe(error)})."
        if (cause := _post_failure(board, size, own, _place_of(error))) != _ALL_FAILED_ALIKE:
            groups.abort()
            groups.give_up(f"{cause} {work.advice}", is_torn=work.is_torn)
            error.add_note(f"The other ranks have been told. {work.advice}")
        raise


def _post_failure(board: Board, size: int, error: str, place: int) -> str:
    """The error of the first member to judge, unless all `size` fail at the same `place`."""

    def are_alike(places: list[int]) -> bool:
        return places.count(place) == size

    with contextlib.suppress(dist.DistError, TimeoutError):  # the store's host may have left
        return board.meet(
            place,
            lambda places: _ALL_FAILED_ALIKE if are_alike(places) else error,
            size=size,
            seconds=_SECONDS_FOR_ALL_TO_FAIL,
            is_complete=are_alike,
            crowd=size,
        )
    return error


def _posted_cause(board: Board) -> str | None:
    with contextlib.suppress(dist.DistError):
        cause: str | None = board.verdict()
        return None if cause == _ALL_FAILED_ALIKE else cause
    return None


@contextlib.contextmanager
def _watching(board: Board, groups: _Groups) -> Iterator[None]:
    """NCCL does not notice that a peer has aborted, so each rank must abort for itself."""
    ended, alarmed = threading.Event(), threading.Event()
    interval = max(_SECONDS_BETWEEN_LOOKS, len(groups.members.ranks) / 2000)

    def watch() -> None:
        while not ended.wait(interval):
            if _posted_cause(board) and not ended.is_set():
                alarmed.set()
                groups.abort()
                return

    threading.Thread(target=watch, name="pgkit failures", daemon=True).start()
    try:
        yield
    except Exception as error:
        if not alarmed.is_set():
            raise
        raise absence_error("The groups were aborted.") from error
    finally:
        ended.set()
    if alarmed.is_set():  # an aborted NCCL collective raises nothing
        raise absence_error("The groups were aborted.")


def _place_of(error: BaseException) -> int:
    lines = [(frame.f_code.co_name, line) for frame, line in traceback.walk_tb(error.__traceback__)]
    return zlib.crc32(repr((type(error).__name__, lines)).encode())


def _who_is_lost(members: Members, name: str, error: BaseException, started: float) -> str:
    try:
        Collective(members).roll_call(name, since=started)
    except Exception as lost:
        if not is_from_waiting(lost):
            raise
        return f"{lost}."
    return f"No rank is lost, but a collective failed while all were to {name} ({error})."
