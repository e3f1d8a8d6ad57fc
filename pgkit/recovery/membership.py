"""Who is still in the run. Every decision is one `compare_set` in torch's store, so nobody leads.

A run is a series of rounds, and a round ends once: done, or in an alarm. After an alarm each rank
answers a roll call. The first to find that the others have answered, are dead or are out of time
writes down who is present, and that list binds all, also a rank that reads it an hour later.
"""

import contextlib
import json
import math
import threading
import time
from collections.abc import Collection, Iterator, Mapping, Sequence

import torch.distributed as dist
from torch.distributed import PrefixStore, ProcessGroup

from pgkit.errors import absence_error
from pgkit.layout.ranks import describe_ranks
from pgkit.meeting.agreement import withdraw
from pgkit.meeting.board import Board, wait_for_count
from pgkit.recovery.errors import EvictedError, StoreLostError
from pgkit.recovery.joining import fresh_name
from pgkit.recovery.liveness import LivenessRing
from pgkit.upstream.torch import aborting, internals

_ALARM = "alarm"
_LINGER_SECONDS = 10.0


class Membership:
    """This rank's part in the rounds, and a thread that breaks its waits when there is an alarm.

    Attributes:
        patience: Half the timeout. A collective waits this long, and then so does the roll call.
        needed: The ranks whose death ends the round.
        interrupted: Whether the thread has aborted this round's groups.
    """

    def __init__(self, ranks: Sequence[int], terms: Mapping[str, object], timeout: float) -> None:
        self.rank, self.alive, self.patience = dist.get_rank(), tuple(ranks), timeout / 2
        self.needed: Collection[int] = ()
        self.interrupted = False
        # A connection of its own, because a client serves one call at a time.
        self._shared = internals.default_store().clone()  # type: ignore[attr-defined]
        withdraw(self._shared, self.rank)  # any request that an earlier process of this rank left
        self._store = PrefixStore(fresh_name(self._shared, self.rank, ranks), self._shared)
        self._round = 0
        self._dead: set[int] = set()
        self._liveness = LivenessRing(ranks, terms, self._note_death)
        self._foreign = set(aborting.live_groups())
        self._tick = max(0.02, len(ranks) / 2000)  # the store gets 2,000 polls a second at most
        self._working: int | None = None
        self._lock, self._closed = threading.Lock(), threading.Event()
        self._answered = threading.Event()
        self._threads = [
            threading.Thread(target=t, daemon=True) for t in (self._watch, self._guard)
        ]
        for thread in self._threads:
            thread.start()

    def own_groups(self) -> list[ProcessGroup]:
        """The groups made since the run began, also by the user's code."""
        return [group for group in aborting.live_groups() if group not in self._foreign]

    def abort_groups(self) -> None:
        aborting.abort_groups(self.own_groups())

    def free_in_background(self, closed: list[ProcessGroup]) -> None:
        """Empty the list. To drop a gloo group is to wait 10 ms or more for its threads."""
        self._threads.append(threading.Thread(target=closed.clear))
        self._threads[-1].start()

    @contextlib.contextmanager
    def watching(self, needed: Collection[int]) -> Iterator[None]:
        """Inside the block, an alarm makes this thread's collectives fail."""
        self.needed, self.interrupted, self._working = needed, False, threading.get_ident()
        try:
            yield
        finally:
            with self._lock:
                self._working = None

    def require_no_alarm(self) -> None:
        """A rank that comes late to a round must not disturb the next one."""
        if self._store.check([self._key("end")]):
            raise absence_error(f"The round was over before rank {self.rank} began it.")

    def require_sound(self) -> None:
        """Raise unless the results of the collectives so far can be believed."""
        if aborting.may_have_failed_silently(self.own_groups(), lambda: self.interrupted):
            raise absence_error("An NCCL collective timed out or was aborted.")

    def stand_by(self) -> None:
        """As a spare, wait until the round ends or the members fall silent."""
        pulse = _Silence(self._store, "pulse")
        while not self._store.check([self._key("end")]) and pulse.seconds() < self.patience:
            time.sleep(self._tick)

    def end_round(self, iteration: int | None) -> int | None:
        """Propose that the round is done at `iteration`, or with `None` raise the alarm.

        The first proposal holds, and is returned. After `None`, call `roll_call`.
        """
        with _store_errors():
            end = self._propose_end(_ALARM if iteration is None else str(iteration))
            if end == _ALARM:
                return None
            self._next_round()
        return int(end)

    def roll_call(self, report: Mapping[str, object]) -> dict[int, dict[str, object]]:
        """The reports of the ranks that go on, the same on each of them.

        Raises:
            EvictedError: This rank is not one of them.
        """
        store, board = self._store, Board(self._store, self._key("roll call"))
        excuses = _Silence(store, self._key("connecting"))

        def is_due() -> bool:
            is_late = excuses.seconds() > self.patience
            return is_late or self._known_dead().union(board.notes()).issuperset(self.alive)

        def judge(answered: list[int]) -> list[int]:
            living = set(answered) - self._known_dead()
            return [rank for rank in self.alive if rank in living]

        with _store_errors():
            store.set(self._key(f"report/{self.rank}"), json.dumps(report))
            board.post(self.rank)
            present = board.await_verdict(judge, is_due, math.inf)
            if self.rank not in present:
                raise EvictedError(
                    f"Rank {self.rank} did not answer within {self.patience:g} s, and ranks "
                    f"{describe_ranks(present)} went on without it. Let this process end. "
                    "If it was only slow, raise the timeout."
                )
            reports = store.multi_get([self._key(f"report/{rank}") for rank in present])
            self.alive = tuple(present)
            self._next_round()
        self._liveness.narrow(self.alive)
        return dict(zip(present, map(json.loads, reports), strict=True))

    def close(self) -> None:
        """Leave the run."""
        self._liveness.close()
        # Rank 0 may be the store's host, and the others have yet to read how the last round ended.
        if self.rank == 0 and self._round:
            readers = f"{self._round - 1}/read"
            with contextlib.suppress(dist.DistError):
                wait_for_count(self._store, readers, len(self.alive), _LINGER_SECONDS)
        self._closed.set()
        for thread in self._threads:
            thread.join()

    def _key(self, name: str) -> str:
        return f"{self._round}/{name}"

    def _propose_end(self, end: str) -> str:
        return self._store.compare_set(self._key("end"), "", end).decode()

    def _next_round(self) -> None:
        self._store.add(self._key("read"), 1)
        self._round += 1

    def _known_dead(self) -> set[int]:
        store = self._store
        return set(map(int, store.get("dead").split())) if store.check(["dead"]) else set()

    def _note_death(self, rank: int) -> None:
        with contextlib.suppress(dist.DistError):
            self._store.append("dead", f"{rank} ")  # type: ignore[attr-defined]
        self._dead.add(rank)

    def _watch(self) -> None:
        store_lost = False
        while not self._closed.wait(self._tick):
            with self._lock:
                try:
                    alarmed = store_lost or self._look()
                except dist.DistError:
                    alarmed = store_lost = True
                self._answered.set()
                # Again at each tick: the working thread may have made new groups meanwhile.
                if alarmed and self._working:
                    self.interrupted = True
                    self.abort_groups()

    def _look(self) -> bool:
        """Whether there is an alarm that the working thread has yet to answer."""
        store = self._store
        store.add("pulse", int(self.rank in self.needed))
        if not self._working:
            return False
        if any(rank in self.needed for rank in tuple(self._dead)):
            self._propose_end(_ALARM)
        if not store.check([self._key("end")]) or store.get(self._key("end")) != _ALARM.encode():
            return False
        withdraw(self._shared, self.rank)
        if aborting.is_connecting(self._working):
            store.add(self._key("connecting"), 1)  # nothing can break that wait, so ask for time
        return True

    def _guard(self) -> None:
        """Hang up on a store that has stopped answering, so that calls to it raise."""
        # Count waits, not seconds: a process that was frozen must not blame the store.
        silent = 0
        while silent < 8 and not self._closed.wait(max(self.patience / 4, self._tick)):
            silent = 0 if self._answered.is_set() else silent + 1
            self._answered.clear()
        if not self._closed.is_set():
            aborting.hang_up(self._shared)


class _Silence:
    """How long a counter in the store has stood still."""

    def __init__(self, store: dist.Store, key: str) -> None:
        self._store, self._key, self._count, self._since = store, key, -1, 0.0

    def seconds(self) -> float:
        now = time.monotonic()
        if (count := self._store.add(self._key, 0)) != self._count:
            self._count, self._since = count, now
        return now - self._since


@contextlib.contextmanager
def _store_errors() -> Iterator[None]:
    try:
        yield
    except dist.DistError as error:
        raise StoreLostError(
            "The host of torch's store is gone or silent, so the ranks cannot regroup. Start the "
            "job again: it resumes from its last checkpoint. To outlive rank 0, host the store in "
            "a process that does not train."
        ) from error
