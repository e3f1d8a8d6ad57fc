"""`Board.meet`: each member posts a note, one of them judges the notes, and all get that verdict.

The judge is whoever comes last or gives up first, so no particular member has to be there. A
meeting uses its keys once. To meet again on the same store, members take the next `Generation`.
"""

import json
import math
import time
from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch.distributed as dist
from torch.distributed import PrefixStore, Store

from pgkit.polling import polls

Verdict = TypeVar("Verdict")
Judge = Callable[[list[Any]], Verdict]

_REPLY_SECONDS = 10.0


def is_plain(store: Store) -> bool:
    """Whether `store` may have only `set`, `get`, `add` and `wait`, as one written in Python."""
    while isinstance(store, PrefixStore):
        store = store.underlying_store
    return not isinstance(store, dist.TCPStore | dist.FileStore | dist.HashStore)


def reply_seconds(size: int) -> float:
    """How long to wait for a judge, who may make a few store calls for each of `size` members."""
    return _REPLY_SECONDS + size / 100


class Board:
    """The keys of one meeting: the members' notes and one verdict, all JSON values."""

    def __init__(self, store: Store, topic: str) -> None:
        self._store, self._is_plain = PrefixStore(topic, store), is_plain(store)

    def meet(
        self,
        note: object,
        judge: Judge[Verdict],
        *,
        size: int,
        seconds: float,
        is_complete: Callable[[list[Any]], bool] | None = None,
        crowd: int = 1,
    ) -> Verdict:
        """Post `note`, and return what `judge` makes of the notes, the same on every member.

        The notes are judged once there are `size` and they are complete, or else after `seconds`.
        `crowd` is how many members poll the store.

        Raises:
            TimeoutError: If the judge falls silent on a plain store, where none can take over.
        """
        deadline = time.monotonic() + seconds
        is_last = self.post(note) >= size and (is_complete is None or is_complete(self.notes()))
        limit = seconds + reply_seconds(size) if self._is_plain else math.inf
        return self.await_verdict(
            judge, lambda: is_last or time.monotonic() >= deadline, limit, crowd
        )

    def post(self, note: object) -> int:
        """Add a note, and return how many there are."""
        if self._is_plain:
            slot = self._store.add("slots", 1)
            self._write(f"note/{slot}", note)
        else:
            self._store.append("notes", json.dumps(note) + "\n")  # type: ignore[attr-defined]
        return self._store.add("count", 1)

    def notes(self) -> list[Any]:
        """The notes so far. Call it after `post`."""
        if self._is_plain:
            slots = range(1, self._store.add("slots", 0) + 1)
            return [note for slot in slots if (note := self._read(f"note/{slot}")) is not None]
        return [json.loads(line) for line in self._store.get("notes").splitlines()]

    def verdict(self) -> Any:
        """The verdict, or `None` if there is none yet."""
        return self._read("verdict")

    def await_verdict(
        self, judge: Judge[Verdict], is_due: Callable[[], bool], seconds: float, crowd: int = 1
    ) -> Verdict:
        """Wait for the verdict, and propose one once `is_due()`. The first proposal holds.

        Raises:
            TimeoutError: If there is none after `seconds`.
        """
        for _ in polls(seconds, crowd):
            if (verdict := self.verdict()) is None and is_due():
                self._propose(judge)
                verdict = self.verdict()
            if verdict is not None:
                return cast(Verdict, verdict)
        raise TimeoutError("The member that began to judge fell silent.")

    def _propose(self, judge: Judge[object]) -> None:
        if not self._is_plain:
            self._store.compare_set("verdict", "", json.dumps(judge(self.notes())))
        elif self._store.add("judges", 1) == 1:
            self._write("verdict", judge(self.notes()))

    def _write(self, key: str, value: object) -> None:
        """A plain store cannot check for a key, so a counter says that it is there."""
        self._store.set(key, json.dumps(value))
        self._store.add(f"has {key}", 1)

    def _read(self, key: str) -> Any:
        is_there = self._store.add(f"has {key}", 0) if self._is_plain else self._store.check([key])
        return json.loads(self._store.get(key)) if is_there else None


class Generation:
    """The current one of a series of meetings. Its `store` has no keys from earlier ones."""

    def __init__(self, store: Store, series: str) -> None:
        self._parent, self._series, self._number = store, series, store.add(series, 0)
        self.store = PrefixStore(f"{series}/{self._number}", store)

    def end(self) -> None:
        """Whoever comes later gets the next generation. Several members may call this."""
        if not is_plain(self._parent):
            self._parent.compare_set(self._series, str(self._number), str(self._number + 1))
        elif self.store.add("ended", 1) == 1:
            self._parent.add(self._series, 1)


def wait_for_count(store: Store, key: str, count: int, seconds: float) -> None:
    """Return when the counter `key` reaches `count`, or after `seconds`."""
    for _ in polls(seconds):
        if store.add(key, 0) >= count:
            return
