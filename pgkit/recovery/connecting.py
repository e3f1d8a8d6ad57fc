"""Make the groups of an offer in the background, while this rank goes on training.

gloo's wait for a peer that has died cannot be broken. Here only a thread is left waiting, on a
connection to the store that nothing else uses.
"""

import atexit
import contextlib
import threading

import torch
import torch.distributed as dist

from pgkit.collections import ProcessGroupCollection
from pgkit.collections.collection import close_collection
from pgkit.collections.collective import Collective
from pgkit.collections.failures import describe
from pgkit.layout import Layout
from pgkit.meeting.agreement import withdraw
from pgkit.recovery.liveness import LivenessRing
from pgkit.recovery.replica import Carrier
from pgkit.recovery.roster import Offer, Roster
from pgkit.recovery.settings import RunSettings
from pgkit.upstream.torch import aborting, internals

_SECONDS_TO_END = 10.0
_at_work: dict[threading.Thread, dist.Store] = {}


@atexit.register
def end_waiting_threads() -> None:
    """If the store's host left first, they would wake while Python shuts down, which aborts it."""
    waiting = {thread: store for thread, store in _at_work.copy().items() if thread.is_alive()}
    for store in waiting.values():
        aborting.hang_up(store)
    for thread in waiting:
        thread.join(_SECONDS_TO_END)


class Connections:
    """This rank's groups for one offer.

    Attributes:
        tag: How the names of the collection's and the carrier's groups begin.
    """

    def __init__(
        self,
        roster: Roster,
        offer: Offer,
        settings: RunSettings,
        device: torch.device,
        timeout: float,
    ) -> None:
        self._roster, self.offer, self.layout = roster, offer, Layout.from_dict(offer.layout)
        self._settings, self._device, self._timeout = settings, device, timeout
        self._rank, self._store, self.tag = dist.get_rank(), roster.store_of(offer), offer.name
        self.ring: LivenessRing | None = None
        self.groups: ProcessGroupCollection | None = None
        self.carrier: Carrier | None = None
        self._is_done = self._is_discarded = False
        self._lock = threading.Lock()
        self._thread = threading.Thread(target=self._work, daemon=True)
        _at_work[self._thread] = self._store
        self._thread.start()

    def take_ring(self) -> LivenessRing:
        ring, self.ring = self.ring, None
        assert ring is not None
        return ring

    def discard(self) -> None:
        """Close the groups. A thread that is still at work does that when it ends."""
        with self._lock:
            self._is_discarded = True
            if self._is_done:
                self._close()

    def hurry(self) -> bool:
        """After `discard`, end the thread's wait for others. False if it has ended, or is stuck."""
        if not self._thread.is_alive() or aborting.is_connecting(self._thread.ident or 0):
            return False
        withdraw(self._store, self._rank)
        self._thread.join(0.01)
        return True

    def _work(self) -> None:
        with contextlib.suppress(dist.DistError):  # the working thread reports a lost store
            try:
                self._connect()
                self._roster.note_ready(self.offer)
            except Exception as error:
                failure = f"Rank {self._rank} could not connect ({describe(error)})."
                self._roster.withdraw(self.offer, failure)
        with self._lock:
            self._is_done = True
            if self._is_discarded:
                self._close()
        del _at_work[self._thread]

    def _connect(self) -> None:
        offer, own = self.offer, self._store.clone()  # type: ignore[attr-defined]
        with internals.aside(own, f"ring of {self.tag}"):
            self.ring = LivenessRing(offer.ranks, {}, self._store)
        with internals.aside(own, self.tag):
            if self._rank in self.layout.ranks:
                if self._device.type == "cuda":  # each thread has a current GPU of its own
                    torch.cuda.set_device(self._device)
                self.groups = self._settings.create(self.layout, self._timeout)
                Collective.of(self.groups).connect_all()
            if self._rank in offer.carriers:
                self.carrier = Carrier(offer.carriers, self._timeout)

    def _close(self) -> None:
        ring, groups, carrier = self.ring, self.groups, self.carrier
        self.ring = self.groups = self.carrier = None
        if ring:
            ring.close()
        if groups is not None:
            close_collection(groups, abort=True)
        if carrier:
            carrier.close(abort=True)
