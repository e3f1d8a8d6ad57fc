"""Senders and receivers find each other in a store, and tell each other how they fare."""

import contextlib
import hashlib
import json
import zlib
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Self

import attrs
import torch.distributed as dist

from pgkit.errors import ConfigError, GroupError, PgkitError, listed
from pgkit.meeting.lobby import invitations, invite
from pgkit.polling import polls

_PREFIX, _CLOSED = "pgkit.rollout.v1", "closed"
_PIECE = 1 << 22  # TCPStore refuses a value over 8 MiB


@contextlib.contextmanager
def _needing_the_store() -> Iterator[None]:
    try:
        yield
    except dist.DistError as error:
        raise GroupError(
            f"The process that hosts the store was lost ({error}). Make a new store, and new ends "
            "on both sides."
        ) from error


@attrs.define(eq=False)
class Meeting:
    """The senders come first in `place`, then the receivers. `store` is this meeting's own."""

    store: dist.Store
    place: int
    senders: int
    receivers: int
    seconds: float
    _turns: int = 0
    _own_keys: deque[str] = attrs.Factory(deque)

    @classmethod
    @_needing_the_store()
    def lead(cls, store: dist.Store, senders: int, receivers: int, seconds: float) -> Self:
        """As the first sender, wait for all the others."""
        lobby = dist.PrefixStore(_PREFIX, store)
        guests = [f"sender {index}" for index in range(1, senders)]
        guests += [f"receiver {index}" for index in range(receivers)]
        name, absent = invite(lobby, guests, seconds, senders, receivers)
        meeting = cls(dist.PrefixStore(name, lobby), 0, senders, receivers, seconds)
        if absent:
            failure = f"{listed(absent).capitalize()} did not come in {seconds:g} s"
            meeting.store.set(_CLOSED, failure)
            raise GroupError(f"{failure}. Start {receivers} receivers on the same store.")
        return meeting

    @classmethod
    @_needing_the_store()
    def join(cls, store: dist.Store, side: str, index: int, seconds: float) -> Self:
        lobby, who = dist.PrefixStore(_PREFIX, store), f"{side} {index}"
        for name, senders, receivers in invitations(lobby, who, seconds):
            place = index if side == "sender" else senders + index
            return cls(dist.PrefixStore(name, lobby), place, senders, receivers, seconds)
        raise GroupError(
            f"Sender 0 did not answer {who} in {seconds:g} s. Make a WeightSender on the same "
            f"store, with receivers above {index}."
        )

    def name_of(self, place: int) -> str:
        return f"sender {place}" if place < self.senders else f"receiver {place - self.senders}"

    @_needing_the_store()
    def exchange(
        self,
        step: str,
        work: Callable[[], object],
        error: type[PgkitError] = ConfigError,
        share: float = 1,
    ) -> list[Any]:
        """What `work` gives on each, as JSON. If it raises on one, all raise `error`.

        Args:
            step: It completes "failed to ...".
            work: This process's part.
            error: What a failure of `work` is raised as.
            share: The part of the timeout to wait for the others.
        """
        cause: Exception | None = None
        try:
            report = json.dumps([True, work()])
        except Exception as caught:
            cause, report = caught, json.dumps([False, f"{type(caught).__name__}: {caught}"])
        self._turns += 1
        keys = [f"{self._turns}/{place}" for place in range(self.senders + self.receivers)]
        self.store.set(keys[self.place], report)
        self._wait_for(keys, step, self.seconds * share, cause)
        reports = list(map(json.loads, self.store.multi_get(keys)))
        self._own_keys.append(keys[self.place])
        if len(self._own_keys) > 1:  # all have come to this turn, so all have read the last
            self.store.delete_key(self._own_keys.popleft())
        for place, (succeeded, result) in enumerate(reports):
            if not succeeded:
                who = self.name_of(place).capitalize()
                raise error(f"{who} failed to {step}: {result}") from cause
        return [result for _, result in reports]

    def _wait_for(
        self, keys: list[str], step: str, seconds: float, cause: Exception | None
    ) -> None:
        for _ in polls(seconds, len(keys)):
            is_closed = self.store.check([_CLOSED])  # first: a process may report, and then close
            if self.store.check(keys):
                return
            if is_closed:
                reason = self.store.get(_CLOSED).decode()
                raise GroupError(f"{reason}, while all were to {step}.") from cause
        absent = [self.name_of(at) for at, key in enumerate(keys) if not self.store.check([key])]
        if absent:
            failure = f"{listed(absent).capitalize()} died or timed out"
            self.store.set(_CLOSED, failure)
            raise GroupError(f"{failure}, while all were to {step}.") from cause

    def leave(self) -> None:
        self.store.compare_set(_CLOSED, "", f"{self.name_of(self.place).capitalize()} has closed")

    def publish(self, data: bytes) -> str:
        """A name under which all can `read` it. What several publish is stored once."""
        packed = zlib.compress(data, 1)
        name = f"{hashlib.sha256(packed).hexdigest()}/{len(packed)}"
        if self.store.add(name, 1) == 1:
            for start in _starts(name):
                self.store.set(f"{name}/{start}", packed[start : start + _PIECE])  # type: ignore[arg-type]
        return name

    def read(self, name: str) -> bytes:
        return zlib.decompress(b"".join(self.store.get(f"{name}/{at}") for at in _starts(name)))


def _starts(name: str) -> Iterable[int]:
    return range(0, int(name.rpartition("/")[2]), _PIECE)
