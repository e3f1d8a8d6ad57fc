"""Which processes are in the run from one roll call to the next, and the offer to add others.

A process has a name of its own, since several may have had its rank. A roster holds one offer at a
time, under one key, and every change to it is a `compare_set`.
"""

import json
from collections.abc import Mapping
from typing import Self

import attrs
from torch.distributed import PrefixStore, Store

from pgkit.arguments import Json

_OFFER, _OPEN, _SHUT = "offer", "open", "shut"


def read(store: Store, key: str) -> str | None:
    """The value of a key that is never deleted, without waiting for it."""
    return store.get(key).decode() if store.check([key]) else None


@attrs.frozen
class Acceptance:
    """The members stop at `iteration`, in `round` or a later one. The rest is the run's history."""

    iteration: int
    round: int
    layouts: list[Json]
    fewest_rows: float


@attrs.frozen
class Offer:
    """New processes offer to join. Once it is accepted, it cannot be withdrawn.

    Attributes:
        joiners: Their ranks, by name.
        processes: They, and those of the roster that are not lost. An idle spare's loss raises no
            alarm, so the roster may still list it.
        layout: The one to go on with.
        carriers: The ranks that will give or take state.
    """

    name: str
    joiners: dict[str, int]
    processes: dict[str, int]
    layout: Json
    carriers: list[int]
    acceptance: Acceptance | None = None

    @property
    def ranks(self) -> list[int]:
        return sorted(self.processes.values())

    @classmethod
    def parse(cls, text: str) -> Self | None:
        if text in (_OPEN, _SHUT):
            return None
        data = json.loads(text)
        return cls(**data | {"acceptance": data["acceptance"] and Acceptance(**data["acceptance"])})

    def text(self) -> str:
        return json.dumps(attrs.asdict(self))


class Roster:
    """The run's roster number `number`. `processes` has their ranks, by name."""

    def __init__(self, run: Store, number: int, processes: Mapping[str, int]) -> None:
        self._run, self._number, self.processes = run, number, dict(processes)
        self._store = PrefixStore(f"roster {number}", run)

    @classmethod
    def all_of(cls, run: Store, start: int = 0) -> list[Self]:
        """The rosters that have been published, from number `start`."""
        found: list[Self] = []
        while text := read(run, f"roster {(number := start + len(found))}"):
            found.append(cls(run, number, json.loads(text)))
        return found

    def later(self) -> list[Self]:
        return self.all_of(self._run, self._number + 1)

    def publish(self) -> Self:
        self._run.set(f"roster {self._number}", json.dumps(self.processes))
        return self

    def followed_by(self, processes: Mapping[str, int]) -> Self:
        return type(self)(self._run, self._number + 1, processes).publish()

    def offer(self) -> Offer | None:
        return Offer.parse(self._swap("", _OPEN))

    def propose(self, offer: Offer) -> None:
        """It does nothing if there is an offer already, or a roll call has begun."""
        self._swap(_OPEN, offer.text())

    def withdraw(self, offer: Offer, failure: str | None = None) -> None:
        """It does nothing if the offer is accepted or gone. The joiners learn of a `failure`."""
        if offer.acceptance is None and self.offer() == offer:
            if failure:
                self.store_of(offer).compare_set("failure", "", failure)
            self._swap(offer.text(), _OPEN)

    def accept(self, offer: Offer, acceptance: Acceptance) -> None:
        self._swap(offer.text(), attrs.evolve(offer, acceptance=acceptance).text())

    def shut(self) -> Offer | None:
        """Before a roll call: allow no further change, and return the offer if it was accepted."""
        text = ""
        while (text := self._swap(text, _SHUT)) != _SHUT:
            if (offer := Offer.parse(text)) and offer.acceptance:
                return offer
        return None

    def store_of(self, offer: Offer) -> Store:
        return PrefixStore(offer.name, self._run)

    def note_ready(self, offer: Offer) -> None:
        """Each of its ranks calls it once connected, and each joiner again to say it will wait."""
        self.store_of(offer).add("ready", 1)

    def is_ready(self, offer: Offer) -> bool:
        return self.store_of(offer).add("ready", 0) == len(offer.ranks) + len(offer.joiners)

    def note_dead(self, rank: int) -> None:
        self._store.set(f"dead/{rank}", "")

    def is_dead(self, rank: int) -> bool:
        return self._store.check([f"dead/{rank}"])

    def leave(self, *, failed: bool) -> None:
        self._store.add("failed", int(failed))
        self._store.add("left", 1)

    def is_deserted(self) -> bool:
        return self._store.add("left", 0) >= len(self.processes)

    def is_finished(self) -> bool:
        """Whether all have left, and none after an error."""
        return self.is_deserted() and not self._store.add("failed", 0)

    def _swap(self, old: str, new: str) -> str:
        return self._store.compare_set(_OFFER, old, new).decode()
