"""Steps that all members take together, and fail together."""

import contextlib
import pickle
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Self, TypeVar

import attrs
import numpy as np
import torch
from torch.distributed import ProcessGroup

from pgkit._core.storage.errors import CheckpointError
from pgkit._errors import ConfigError, PgkitError
from pgkit.collections import ProcessGroupCollection

Report = TypeVar("Report")
Reply = TypeVar("Reply")

_LABEL = "checkpoint"
# After a timeout gloo closes a group's sockets for good, so the next call needs a new group.
_broken: "weakref.WeakSet[ProcessGroup]" = weakref.WeakSet()


@attrs.frozen
class _Failure:
    kind: type[PgkitError]
    message: str
    breaks_group: bool = False


@attrs.frozen
class Team:
    """The members, on a gloo group that training never uses. The first of them leads.

    Each talks only to the leader. A lost rank then fails everyone at once, and by name, where a
    collective would leave those who are not its neighbours waiting for the timeout.
    """

    group: ProcessGroup
    ranks: Sequence[int]

    @classmethod
    def of(cls, groups: ProcessGroupCollection) -> Self:
        if groups._side_group(_LABEL) in _broken:
            groups._state.drop_side_group(_LABEL)
        return cls(groups._side_group(_LABEL), groups.layout.ranks)

    @property
    def place(self) -> int:
        return self.group.rank()

    def step(
        self,
        name: str,
        work: Callable[[], Report],
        decide: Callable[[list[Report]], Sequence[Reply]] | None = None,
    ) -> Reply:
        """Run `work` everywhere, then `decide` on the leader, which gives each member a reply.

        If either raises anywhere, every member raises.
        """
        cause = None
        try:
            report = pickle.dumps((name, work()))
        except Exception as error:
            cause, report = error, pickle.dumps((name, self._failure(name, error)))
        if self.place:
            try:
                self._send(report, 0)
                reply: Any = pickle.loads(self._receive(0))
            except RuntimeError as error:
                cause, reply = error, self._lost(name, 0, error)
        else:
            try:
                replies = self._lead(name, report, decide)
            except Exception as error:
                cause, replies = error, [self._failure(name, error)] * len(self.ranks)
            for place in range(1, len(self.ranks)):
                with contextlib.suppress(RuntimeError):  # the next step reports a lost member
                    self._send(pickle.dumps(replies[place]), place)
            reply = replies[0]
        if isinstance(reply, _Failure):
            if reply.breaks_group:
                _broken.add(self.group)
            raise reply.kind(reply.message) from cause
        return reply  # type: ignore[no-any-return]

    @contextlib.contextmanager
    def failing_in(self, name: str) -> Iterator[None]:
        """Work that comes before the step `name`. If it raises, that step fails for everyone."""
        try:
            yield
        except Exception as error:

            def fail(error: Exception = error) -> None:
                raise error

            self.step(name, fail)

    def _lead(self, name: str, own: bytes, decide: Any) -> Sequence[Any]:
        reports = [pickle.loads(own)[1]]
        for place in range(1, len(self.ranks)):
            try:
                theirs, report = pickle.loads(self._receive(place))
            except RuntimeError as error:
                theirs, report = name, self._lost(name, place, error)
            if theirs != name:
                report = _Failure(
                    ConfigError,
                    f"Rank {self.ranks[0]} is to {name}, but rank {self.ranks[place]} is to "
                    f"{theirs}. All members must make the same checkpoint calls, in one order.",
                )
            reports.append(report)
        failures = [report for report in reports if isinstance(report, _Failure)]
        failure = max(failures, key=lambda each: each.breaks_group, default=None)
        return decide(reports) if decide and not failure else [failure] * len(reports)

    def _failure(self, name: str, error: Exception) -> _Failure:
        rank = self.ranks[self.place]
        if isinstance(error, PgkitError):
            return _Failure(type(error), f"{error} (rank {rank})" if self.place else str(error))
        what = f"{type(error).__name__}: {error}"
        return _Failure(CheckpointError, f"Rank {rank} failed to {name}: {what}")

    def _lost(self, name: str, place: int, error: Exception) -> _Failure:
        leader = "" if place else ", or was still waiting for a rank that its own error names,"
        return _Failure(
            CheckpointError,
            f"Rank {self.ranks[place]} died or timed out{leader} while all were to {name}: {error}",
            breaks_group=True,
        )

    def _send(self, message: bytes, place: int) -> None:
        for part in (len(message).to_bytes(8), message):
            self.group.send(
                [torch.from_numpy(np.frombuffer(part, np.uint8).copy())], place, 0
            ).wait()

    def _receive(self, place: int) -> bytes:
        def take(size: int) -> bytes:
            part = np.empty(size, np.uint8)
            self.group.recv([torch.from_numpy(part)], place, 0).wait()
            return part.tobytes()

        return take(int.from_bytes(take(8)))

    def require_same(self, arguments: Sequence[dict[str, Any]]) -> None:
        """Refuse members' arguments, by name, that differ from the leader's."""
        for rank, theirs in zip(self.ranks, arguments, strict=True):
            for name, value in arguments[0].items():
                if theirs[name] != value:
                    raise ConfigError(
                        f"{name} is {value!r} on rank {self.ranks[0]} but {theirs[name]!r} on "
                        f"rank {rank}. Pass the same on every member."
                    )
