"""Tell a dead process from a slow one at once: the kernel closes the sockets of a dead one."""

import contextlib
import threading
from collections.abc import Mapping, Sequence
from datetime import timedelta

import torch
import torch.distributed as dist
from torch.distributed import Store

from pgkit.collections.communicators import Communicators
from pgkit.recovery.roster import read
from pgkit.recovery.starting import START_TIMEOUT
from pgkit.upstream.torch import aborting

_FOR_EVER = timedelta(days=3650)


class LivenessRing:
    """A gloo group on which nothing is sent. Each rank listens to the next, in a ring.

    Attributes:
        seen_dead: The ranks whose death this one has heard. It tells the others through `store`.
    """

    def __init__(self, ranks: Sequence[int], terms: Mapping[str, object], store: Store) -> None:
        self._ranks, self._store = list(ranks), store
        self.seen_dead: frozenset[int] = frozenset()
        self._owner = Communicators(ranks, terms, backend="gloo", timeout=START_TIMEOUT)
        self._groups = [self._owner.open("liveness", ranks)]
        self._alive = set(ranks)
        self._listeners: dict[int, threading.Thread] = {}
        self._lock = threading.Lock()
        self.narrow(ranks)

    def known_dead(self) -> set[int]:
        return set(map(int, (read(self._store, "dead") or "").split()))

    def narrow(self, alive: Sequence[int]) -> None:
        """Drop the ranks that are not in `alive`, and listen to the next one that is left."""
        with self._lock:
            self._alive.intersection_update(alive)
            after = self._ranks.index(dist.get_rank())
            ring = self._ranks[after + 1 :] + self._ranks[:after]
            peer = next((rank for rank in ring if rank in self._alive), None)
            if peer is not None and peer not in self._listeners:
                listener = threading.Thread(target=self._listen, args=[peer], daemon=True)
                self._listeners[peer] = listener
                listener.start()

    def close(self) -> None:
        """Leave the ring. The others then count this rank as dead."""
        self.narrow([])
        aborting.abort_groups(self._groups)
        for listener in self._listeners.values():
            listener.join()
        self._groups.clear()
        self._owner.close(abort=True)

    def _listen(self, peer: int) -> None:
        with contextlib.suppress(RuntimeError):
            self._groups[0].recv([torch.zeros(1)], self._ranks.index(peer), 0).wait(_FOR_EVER)
        if peer in self._alive:
            with contextlib.suppress(dist.DistError):
                self._store.append("dead", f"{peer} ")  # type: ignore[attr-defined]
            self.seen_dead |= {peer}
            self.narrow([rank for rank in self._ranks if rank != peer])
