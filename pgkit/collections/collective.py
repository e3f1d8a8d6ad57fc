"""Run a step on all members, and give them one verdict.

There are two ways to learn how the others fared. A *vote* is one all-reduce, which says whether all
are in the same step and none failed. *Reports* go to the first member over gloo, and it answers
each: it sees at once which connection has closed, and gloo can wait for a disk or a download.

Every public call opens with a vote, so any two calls find out that they are out of step. A vote
that goes wrong is followed by reports, which name the ranks concerned.
"""

import contextlib
import math
import pickle
import time
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from datetime import timedelta
from typing import Any, NoReturn, Self, TypeVar

import attrs
import numpy as np
import torch
import torch.distributed as dist
from torch.distributed import ProcessGroup

from pgkit.collections.backends import backend_of
from pgkit.collections.collection import ProcessGroupCollection, members_of
from pgkit.collections.members import Members
from pgkit.errors import ConfigError, GroupError, PgkitError, absence_error
from pgkit.layout.ranks import name_ranks
from pgkit.upstream.torch.aborting import abort_groups
from pgkit.upstream.torch.copies import to_device
from pgkit.upstream.torch.pickling import dumps

T = TypeVar("T")
Reply = TypeVar("Reply")

_VOTES = "votes"
_VERDICT_OF = "_pgkit_verdict_of"
_HEADER = 3  # whether the work failed, the step's checksum, and its negative
_WIDTH = 20  # the most numbers in a vote. It is fixed, so that the votes of any two steps match.


@attrs.frozen
class _Failure:
    """An error for all members to raise. If a member is `lost`, their group must be replaced."""

    kind: type[PgkitError]
    message: str
    lost: bool = False


@attrs.frozen
class _Report:
    name: str
    value: bytes = b""
    failure: _Failure | None = None


@attrs.frozen
class Collective:
    """Steps that all `members` take together. A step's `name` completes "Rank 3 failed to ...".

    Members in different steps raise `ConfigError`. If one is lost, the others raise `error` if
    that is a `RuntimeError`, and else `GroupError`.

    Attributes:
        error: What a failure of one member's work is raised as on the others.
        shared: The errors that keep their own type on every member. If this is given, all raise
            the first member's failure. If not, a member that failed raises its own.
        channel: The side group for reports. Another thread needs another one.
    """

    members: Members
    error: type[PgkitError] = ConfigError
    shared: type[PgkitError] | None = None
    channel: str = "reports"

    @classmethod
    def of(cls, groups: ProcessGroupCollection) -> Self:
        return cls(members_of(groups))

    def maxima(self, name: str, work: Callable[[], Sequence[float]]) -> list[list[float]]:
        """One all-reduce. For each number that `work` gives, its maximum in each replica."""
        self._require_whole_state()
        values, cause = _attempt(work)
        self.members.finish_opening()
        table = self._ballot(name, values or (), failed=cause is not None)
        report, interruption = self._report(name, None, cause), None
        if len(self.members.ranks) > 1:
            self.members.has_voted = True
            votes, started = self._vote_group(), time.monotonic()
            if self._on_gloo():
                self.connect()  # while all are still there to connect to
            try:
                dist.all_reduce(table, dist.ReduceOp.MAX, votes)
            except RuntimeError as error:
                interruption = error
                self._give_up_votes(votes)
                report = _Report(name, failure=self._lost(f"Not all ranks came to {name}: {error}"))
        table = table.cpu()
        failed, checksum, negated = table[0, :_HEADER].tolist()
        if interruption or checksum != -negated:
            self._decide(report, interruption or cause, None, since=started)
        if failed:
            try:
                reports = gather(report, votes) if len(self.members.ranks) > 1 else {0: report}
            except RuntimeError:  # a member has died since it voted
                self._give_up_votes(votes)
                self._decide(report, cause, None, since=started)
                raise
            self._raise(self._verdict(list(reports.values())), cause)
        return table[:, _HEADER : _HEADER + len(values or ())].T.tolist()

    @contextlib.contextmanager
    def checking(self, name: str) -> Iterator[None]:
        """If the block raises on any member, it raises on all. It costs one all-reduce."""
        try:
            yield
        except Exception as error:
            self.maxima(name, _raising(error))
        self.maxima(name, tuple)

    def require_same_number(self, name: str, what: str, work: Callable[[], int]) -> None:
        most, negated = map(max, self.maxima(name, lambda: [number := work(), -number]))
        if most != -negated:
            raise ConfigError(
                f"{what} is {-negated:.0f} on some ranks and {most:.0f} on others. "
                "Make the same calls on every rank."
            )

    def begin(
        self, name: str, work: Callable[[], T], decide: Callable[[list[T]], Reply] | None = None
    ) -> Reply:
        """The first `step` of a call. It also votes, in case others wait in `maxima` instead."""
        return self._opening(name, work, decide)()

    def begin_in_background(self, name: str) -> Future[None]:
        """As `begin`, but return at once. This rank's next call waits for the step to finish."""
        self.members.opening = ThreadPoolExecutor(1).submit(self._opening(name, tuple, None))
        return self.members.opening

    def step(
        self, name: str, work: Callable[[], T], decide: Callable[[list[T]], Reply] | None = None
    ) -> Reply:
        """Run `work` everywhere, then `decide` on the first member. All get what that returns."""
        return self.scatter(name, work, decide and (lambda found: [decide(found)] * len(found)))

    def scatter(
        self,
        name: str,
        work: Callable[[], T],
        decide: Callable[[list[T]], Sequence[Reply]] | None,
    ) -> Reply:
        """As `step`, but `decide` gives each member a reply of its own."""
        value, cause = _attempt(lambda: pickle.dumps(work()))
        reply: Reply = self._decide(self._report(name, value, cause), cause, decide)
        return reply

    def run(self, name: str, work: Callable[[], T]) -> T:
        """A `step` that gives each member its own result, which need not pickle."""
        own: list[T] = []
        self.step(name, lambda: own.append(work()))
        return own[0]

    @contextlib.contextmanager
    def before(self, name: str) -> Iterator[None]:
        """Work that comes before the `step` of this name. If it raises, that step fails for all."""
        try:
            yield
        except Exception as error:
            self.step(name, _raising(error))

    def agree_on(self, name: str, arguments: Mapping[str, object]) -> None:
        """A `step` that refuses `arguments` unless they are the same on every member."""
        self.step(name, lambda: arguments, self.require_same)

    def require_same(self, arguments: Sequence[Mapping[str, object]]) -> None:
        """For `decide`: refuse members' arguments, by name, that differ from the first one's."""
        ranks = self.members.ranks
        for name, value in arguments[0].items():
            pairs = zip(ranks, arguments, strict=True)
            if others := {rank: own[name] for rank, own in pairs if own[name] != value}:
                theirs = next(iter(others.values()))
                raise ConfigError(
                    f"{name} is {value!r:.200} on rank {ranks[0]} but {theirs!r:.200} on "
                    f"{name_ranks(others).lower()}. Pass the same on every member."
                )

    def roll_call(self, name: str, since: float) -> None:
        """Raise if a member is lost. All survivors call it, after a wait that began at `since`."""
        self._decide(_Report(name), None, None, since=since)

    def connect(self) -> ProcessGroup:
        """The group for reports. The first call is collective."""
        return self.members.side_group(self.channel)

    def connect_all(self) -> None:
        """Make the groups for votes and reports ahead of their first use. It is collective."""
        self._vote_group()
        self.connect()

    def _opening(
        self, name: str, work: Callable[[], T], decide: Callable[[list[T]], Reply] | None
    ) -> Callable[[], Reply]:
        """Start the vote now, in order with this rank's other calls, and return the step to run."""
        self._require_whole_state()
        self.members.finish_opening()
        votes = voting = None
        if len(self.members.ranks) > 1 and (self._on_gloo() or self.members.has_voted):
            votes, ballot = self._vote_group(), self._ballot(name, (), failed=False)
            with contextlib.suppress(RuntimeError):  # the reports will say why
                voting = dist.all_reduce(ballot, dist.ReduceOp.MAX, votes, async_op=True)

        def take_step() -> Reply:
            try:
                return self.step(name, work, decide)
            finally:
                if votes and self.channel in self.members.broken:
                    self._give_up_votes(votes)
                elif votes and voting:
                    try:
                        voting.wait()
                    except RuntimeError:  # a member died after its report; the next step names it
                        abort_groups([votes])

        return take_step

    def _require_whole_state(self) -> None:
        if self.members.is_torn:
            self.members.require_not_aborted()

    def _on_gloo(self) -> bool:
        return self.members.device.type == "cpu" and "gloo" in backend_of(self.members.whole)

    def _vote_group(self) -> ProcessGroup:
        """A timeout leaves a gloo group unusable, so on gloo the vote has a group of its own.

        On NCCL it shares one, because another communicator would cost GPU memory.
        """
        return self.members.side_group(_VOTES) if self._on_gloo() else self.members.group()

    def _give_up_votes(self, votes: ProcessGroup) -> None:
        """Abort the vote's group to wake all members. Only a lost rank's neighbours notice it."""
        abort_groups([votes])
        if self._on_gloo():
            self.members.broken.add(_VOTES)

    def _ballot(self, name: str, values: Sequence[float], *, failed: bool) -> torch.Tensor:
        """One row for each replica. The maximum of a negated number gives its minimum."""
        table = np.full((self.members.replicas, _HEADER + _WIDTH), -math.inf)
        checksum = zlib.crc32(name.encode())
        table[0, :_HEADER] = failed, checksum, -checksum
        table[self.members.replica, _HEADER : _HEADER + len(values)] = values
        with torch.inference_mode(False):  # gloo's thread could not write to an inference tensor
            ballot = torch.from_numpy(table)
            return to_device(ballot, self.members.device) if len(self.members.ranks) > 1 else ballot

    def _report(self, name: str, value: bytes | None, error: Exception | None) -> _Report:
        if error is None:
            return _Report(name, value or b"")
        kind = type(error) if self.shared and isinstance(error, self.shared) else self.error
        said = str(error) if isinstance(error, PgkitError) else f"{type(error).__name__}: {error}"
        return _Report(name, failure=_Failure(kind, said))

    def _lost(self, message: str) -> _Failure:
        kind = self.error if issubclass(self.error, RuntimeError) else GroupError
        return _Failure(kind, message, lost=True)

    def _verdict(self, reports: Sequence[_Report]) -> _Failure | None:
        by_rank = dict(zip(self.members.ranks, reports, strict=True))
        failures = {rank: report.failure for rank, report in by_rank.items()}
        if lost := next((f for f in failures.values() if f and f.lost), None):
            return lost
        if len(names := dict.fromkeys(report.name for report in reports)) > 1:
            came = {name: [r for r in by_rank if by_rank[r].name == name] for name in names}
            calls = (f"{name_ranks(ranks).lower()} came to {name}" for name, ranks in came.items())
            return _Failure(
                ConfigError,
                f"The ranks are out of step: {', but '.join(calls)}. All members must make the "
                "same calls, in the same order.",
            )
        if not any(failures.values()):
            return None
        ranks, first = first_failure(failures)
        return _Failure(first.kind, f"{ranks} failed to {reports[0].name}: {first.message}")

    def _decide(
        self,
        own: _Report,
        cause: Exception | None,
        decide: Callable[[list[Any]], Sequence[object]] | None,
        since: float | None = None,
    ) -> Any:
        """Report, and get a reply. A wait that began at `since` counts towards the timeout."""
        link = _Link(self.connect(), self.members.timeout, since)
        if link.group.rank():
            try:
                link.send(own, 0)
                reply = link.receive(0)
            except RuntimeError as error:
                cause, reply = error, self._absent(own.name, 0, error)
        else:
            reports, absent = [own], None
            for place in range(1, link.group.size()):
                try:
                    reports.append(link.receive(place))
                except RuntimeError as error:
                    absent = absent or self._absent(own.name, place, error)
            replies: Sequence[object] = [absent or self._verdict(reports)] * link.group.size()
            try:
                if decide and replies[0] is None:
                    replies = decide([pickle.loads(report.value) for report in reports])
            except Exception as error:
                cause, failure = error, self._report(own.name, None, error).failure
                replies = [failure] * len(replies)
            for place in range(1, len(replies)):
                with contextlib.suppress(RuntimeError):  # the next step reports a lost member
                    link.send(replies[place], place)
            reply = replies[0]
        if isinstance(reply, _Failure):
            self._raise(reply, cause)
        return reply

    def _absent(self, name: str, place: int, error: Exception) -> _Failure:
        waiting = "" if place else ", or was still waiting for a rank that its own error names,"
        rank = self.members.ranks[place]
        return self._lost(
            f"Rank {rank} died or timed out{waiting} while all were to {name}: {error}"
        )

    def _raise(self, verdict: _Failure | None, own: Exception | None) -> NoReturn:
        assert verdict is not None
        try:
            if verdict.lost:
                self.members.broken.add(self.channel)
                raise absence_error(verdict.message, verdict.kind) from own
            quoted = self.shared and isinstance(own, self.shared) and str(own) in verdict.message
            if own is not None and (quoted or not self.shared):
                raise own
            raise verdict.kind(verdict.message) from own
        except Exception as error:
            vars(error)[_VERDICT_OF] = id(self.members)
            raise


def is_verdict_of(members: Members, error: BaseException) -> bool:
    """Whether all of `members` are known to raise with this one."""
    return vars(error).get(_VERDICT_OF) == id(members)


class _Link:
    """Pickled messages between the first member and each of the others."""

    def __init__(self, group: ProcessGroup, timeout: timedelta | None, since: float | None) -> None:
        self.group, self._limit = group, timedelta(0)  # zero means the group's own timeout
        if since is not None:
            whole = timeout or dist.default_pg_timeout
            self._limit = max(whole - timedelta(seconds=time.monotonic() - since), whole / 10)

    def send(self, message: object, place: int) -> None:
        data = pickle.dumps(message)
        for part in (len(data).to_bytes(8), data):
            tensor = torch.from_numpy(np.frombuffer(part, np.uint8).copy())
            self.group.send([tensor], place, 0).wait(self._limit)

    def receive(self, place: int) -> Any:
        def take(size: int) -> bytes:
            part = np.empty(size, np.uint8)
            self.group.recv([torch.from_numpy(part)], place, 0).wait(self._limit)
            return part.tobytes()

        return pickle.loads(take(int.from_bytes(take(8))))


def gather(own: T, group: ProcessGroup) -> dict[int, T]:
    """Every rank's value, by global rank. It handles no failure, so call it after a step."""
    values = [b""] * group.size()
    dist.all_gather_object(values, dumps(own), group)
    return dict(zip(dist.get_process_group_ranks(group), map(pickle.loads, values), strict=True))


def first_failure(reports: Mapping[int, T | None]) -> tuple[str, T]:
    """The ranks, in words, that made the first report that is not `None`, and that report."""
    first = next(report for report in reports.values() if report is not None)
    return name_ranks(rank for rank, report in reports.items() if report == first), first


def _attempt(work: Callable[[], T]) -> tuple[T | None, Exception | None]:
    try:
        return work(), None
    except Exception as error:
        return None, error


def _raising(error: Exception) -> Callable[[], NoReturn]:
    def fail() -> NoReturn:
        raise error

    return fail
