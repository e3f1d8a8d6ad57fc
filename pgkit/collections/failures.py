"""Work in which members wait for each other in Megatron's own collectives, where none can vote.

A member that fails there leaves its error in the store and aborts the collection's groups. That
wakes the others, who quote the error. If there is none, they find out by reports who is lost.
"""

import contextlib
import re
import threading
import traceback
import zlib
from collections.abc import Iterator
from time import monotonic

import attrs
import torch
import torch.distributed as dist
from torch.distributed import ProcessGroup, Store

from pgkit.collections.backends import backend_of, is_fake, is_nccl
from pgkit.collections.borrowing import groups_by_name
from pgkit.collections.collection import ProcessGroupCollection, members_of, state_of
from pgkit.collections.collective import Collective, is_verdict_of
from pgkit.collections.members import Members
from pgkit.errors import absence_error, is_absence
from pgkit.polling import polls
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
    """The block sets `is_torn` while a failure would leave members' weights at different steps."""

    is_torn: bool = False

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


@contextlib.contextmanager
def failing_together(groups: ProcessGroupCollection, name: str) -> Iterator[Work]:
    """If the block raises on one member, or one dies in it, all raise. It costs one all-reduce.

    `name` completes "Rank 3 failed to ...". The groups stay usable only if all fail at one line.
    """
    members, work = members_of(groups), Work()
    if len(members.ranks) == 1 or members.is_watched or is_fake(backend_of()):
        yield work
        return
    members.require_not_aborted()
    whole, started = members.group(), monotonic()
    board = _Board(whole.get_group_store(), f"failure {members.failures}", len(members.ranks))
    try:
        with _watching(board, groups) if is_nccl(backend_of(whole)) else contextlib.nullcontext():
            yield work
            ended = torch.zeros(1, device=members.device)
            dist.all_reduce(ended, group=whole)
            ended.item()
    except BaseException as error:  # a rank may also catch SystemExit or Ctrl-C, and live on
        if is_verdict_of(members, error):
            raise
        members.failures += 1
        if is_from_waiting(error):
            _abort(groups)
            cause = board.cause() or _who_is_lost(members, name, error, started)
            members.give_up(f"{cause} {work.advice}", is_torn=work.is_torn)
            raise absence_error(f"{cause} {work.advice}") from error
        own = f"Rank {dist.get_rank()} failed to {name} ({describe(error)})."
        if (cause := board.post(own, _place_of(error))) != _ALL_FAILED_ALIKE:
            _abort(groups)
            members.give_up(f"{cause} {work.advice}", is_torn=work.is_torn)
            error.add_note(f"The other ranks have been told. {work.advice}")
        raise


@attrs.frozen
class _Board:
    """The store's keys for one failure. It makes only calls that every kind of store has."""

    store: Store
    prefix: str
    size: int

    def post(self, error: str, place: int) -> str:
        """The error of the first member to decide, unless all come to fail at the same `place`."""
        with contextlib.suppress(dist.DistError):  # the store's host may have left
            self._add(f"at {place}", 1)
            looks = polls(_SECONDS_FOR_ALL_TO_FAIL, self.size)
            alike = any(self._add(f"at {place}", 0) == self.size for _ in looks)
            if self._add("deciders", 1) == 1:
                self.store.set(f"{self.prefix}/cause", _ALL_FAILED_ALIKE if alike else error)
            return self.store.get(f"{self.prefix}/cause").decode()
        return error

    def cause(self) -> str | None:
        with contextlib.suppress(dist.DistError):
            if self._add("deciders", 0):
                cause = self.store.get(f"{self.prefix}/cause").decode()
                return None if cause == _ALL_FAILED_ALIKE else cause
        return None

    def _add(self, key: str, amount: int) -> int:
        return self.store.add(f"{self.prefix}/{key}", amount)


@contextlib.contextmanager
def _watching(board: _Board, groups: ProcessGroupCollection) -> Iterator[None]:
    """NCCL does not notice that a peer has aborted, so each rank must abort for itself."""
    ended, alarmed = threading.Event(), threading.Event()

    def watch() -> None:
        while not ended.wait(max(_SECONDS_BETWEEN_LOOKS, board.size / 2000)):
            if board.cause() and not ended.is_set():
                alarmed.set()
                return _abort(groups)
        return None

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


def _abort(groups: ProcessGroupCollection) -> None:
    held = (*groups_by_name(state_of(groups).roles).values(), *members_of(groups).step_groups())
    abort_groups({group for group in held if isinstance(group, ProcessGroup) and group.size() > 1})


def _who_is_lost(members: Members, name: str, error: BaseException, started: float) -> str:
    try:
        Collective(members).roll_call(name, since=started)
    except Exception as lost:
        if not is_from_waiting(lost):
            raise
        return f"{lost}."
    return f"No rank is lost, but a collective failed while all were to {name} ({error})."
