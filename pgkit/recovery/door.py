"""What every process of a run does so that new ones can join it."""

import contextlib
import threading
from collections.abc import Collection, Sequence

import torch
import torch.distributed as dist

from pgkit.collections import ProcessGroupCollection
from pgkit.layout import Layout
from pgkit.recovery.connecting import Connections
from pgkit.recovery.errors import EvictedError
from pgkit.recovery.membership import Membership, store_errors
from pgkit.recovery.replica import Carrier
from pgkit.recovery.roster import Acceptance, Offer
from pgkit.recovery.settings import RunSettings

_LOOK_SECONDS = 0.1


class Door:
    """Its thread shows this process to be alive, and connects for each offer that names it.

    Attributes:
        device: That of the thread which trains.
        prepared: The groups of the offer that the last roll call took in, until they are used.
    """

    def __init__(self, membership: Membership, settings: RunSettings) -> None:
        self._membership, self._settings = membership, settings
        self.device = torch.device("cpu")
        self.prepared: Connections | None = None
        self._current: Connections | None = None
        self._discarded: list[Connections] = []
        self._latest: str | None = None
        self._lock, self._closed = threading.Lock(), threading.Event()
        self._thread = threading.Thread(target=self._attend, daemon=True)
        self._thread.start()

    def ready_offer(self) -> Offer | None:
        """The offer for which all have connected. Without a joiner, it does not ask the store."""
        roster, current = self._membership.roster, self._current
        if not (current and (ring := current.ring)):
            return None
        offer = roster.offer()
        if not (offer and offer.name == current.offer.name and roster.is_ready(offer)):
            return None
        if ring.known_dead():
            roster.withdraw(offer)
        return offer

    def must_stop(self, iteration: int, layouts: Sequence[Layout], fewest_rows: float) -> bool:
        """Between two steps: accept an offer, and say whether its time has come.

        That is one step later. No member can finish that step before the acceptor has begun it, so
        all get the same answer.
        """
        roster, offer = self._membership.roster, self.ready_offer()
        if offer and not offer.acceptance:
            if (layout := self._settings.layout_on(offer.ranks)) == Layout.from_dict(offer.layout):
                history = [each.to_dict() for each in layouts], fewest_rows
                roster.accept(offer, Acceptance(iteration + 1, self._membership.round, *history))
            else:
                roster.withdraw(offer, f"The run's fits= chooses {layout!r}. Pass the same one.")
            offer = roster.offer()
        return bool(offer and offer.acceptance and iteration >= offer.acceptance.iteration)

    def shut(self) -> Collection[int]:
        """Before a roll call. It will include an accepted offer's joiners, who are returned."""
        self.discard_prepared()
        membership = self._membership
        with self._lock, store_errors():
            if not (offer := membership.roster.shut()):
                self._discard()
                return ()
            if membership.name not in offer.processes:
                raise EvictedError(
                    f"Rank {membership.rank} was a spare and fell silent, and the others went on "
                    "without it. Let this process end."
                )
            self.prepared, self._current = self._current, None
            assert self.prepared is not None  # an offer is accepted only when all have connected
            membership.admit(offer, self.prepared.take_ring())
            return offer.joiners.values()

    def take(self) -> tuple[ProcessGroupCollection | None, Carrier | None]:
        """This rank's prepared groups, if it has any. From now on an alarm aborts them."""
        prepared, self.prepared = self.prepared, None
        if prepared is None:
            return None, None
        self._membership.adopted = prepared.tag
        return prepared.groups, prepared.carrier

    def discard_prepared(self) -> None:
        prepared, self.prepared = self.prepared, None
        if prepared:
            prepared.discard()

    def close(self) -> None:
        self._closed.set()
        self._thread.join()
        self._discard()
        self.discard_prepared()
        with contextlib.suppress(dist.DistError):
            while any(each.hurry() for each in self._discarded):
                pass

    def _attend(self) -> None:
        with contextlib.suppress(dist.DistError):
            while not self._closed.wait(max(_LOOK_SECONDS, 4 * self._membership.tick)):
                with self._lock:
                    self._look()

    def _look(self) -> None:
        membership, roster = self._membership, self._membership.roster
        membership.store.add(f"beat/{membership.name}", 1)
        offer = roster.offer()
        if (name := offer.name if offer else None) != self._latest:
            self._latest = name
            self._discard()
            if offer and membership.name in offer.processes:
                self._current = Connections(
                    roster, offer, self._settings, self.device, membership.patience
                )
        for each in self._discarded:
            each.hurry()

    def _discard(self) -> None:
        if current := self._current:
            self._current = None
            self._discarded.append(current)
            current.discard()
