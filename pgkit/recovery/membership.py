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
import uuid
from collections.abc import Collection, Iterator, Mapping, Sequence

import torch.distributed as dist
from torch.distributed import PrefixStore, ProcessGroup

from pgkit.errors import absence_error
from pgkit.layout.ranks import describe_ranks
from pgkit.meeting.agreement import withdraw
from pgkit.meeting.board import Board, wait_for_count
from pgkit.recovery.errors import EvictedError, StoreLostError
from pgkit.recovery.liveness import LivenessRing
from pgkit.recovery.roster import Offer, Roster, read
from pgkit.recovery.starting import advertise, find_run, own_runs
from pgkit.upstream.torch import aborting, internals

_ALARM = "alarm"
_LINGER_SECONDS = 10.0


class Membership:
    """This rank's part in the rounds, and a thread that breaks its waits when there is an alarm.

    Attributes:
        name: Of this process.
        store: The run's own keys.
        is_newcomer: Whether the run was under way when this process came. It is then outside
            until `admit`.
        patience: Half the timeout. A collective waits this long, and then so does the roll call.
        needed: The ranks whose death ends the round.
        interrupted: Whether the thread has aborted this round's groups.
        adopted: The tag of the groups that were made aside, and are now in use.
    """

    def __init__(self, ranks: Sequence[int], terms: Mapping[str, object], timeout: float) -> None:
        self.rank, self.patience = dist.get_rank(), timeout / 2
        self.needed: Collection[int] = ()
        self.interrupted = False
        self.adopted: str | None = None
        # A connection of its own, because a client serves one call at a time.
        self._shared = internals.default_store().clone()  # type: ignore[attr-defined]
        self._run, self.is_newcomer = find_run(ranks, timeout)
        self.store = PrefixStore(self._run, self._shared)
        self.name = uuid.uuid4().hex if self.is_newcomer else str(self.rank)
        self.roster = Roster(self.store, 0, {str(rank): rank for rank in ranks})
        self._expected = self.roster.processes  # at the next roll call
        self.round = 0
        self._liveness: LivenessRing | None = None
        if not self.is_newcomer:
            self._take_over_rank()
            with internals.aside(self.store, "ring"):
                self._liveness = LivenessRing(ranks, terms, self.store)
            if self.rank == ranks[0]:
                self.store.set("terms", json.dumps(terms))
                self.roster.publish()
                advertise(self._run, ranks)
        self._foreign = set(aborting.live_groups())
        self.tick = max(0.02, len(ranks) / 2000)  # the store gets 2,000 polls a second at most
        self._working: int | None = None
        self._lock, self._closed = threading.Lock(), threading.Event()
        self._answered = threading.Event()
        self._threads = [
            threading.Thread(target=t, daemon=True) for t in (self._watch, self._guard)
        ]
        for thread in self._threads:
            thread.start()

    @property
    def alive(self) -> tuple[int, ...]:
        return tuple(sorted(self._expected.values()))

    def own_groups(self) -> list[ProcessGroup]:
        """The groups made since the run began, also by the user's code, but not those set aside."""
        adopted = f"{internals.ASIDE}{self.adopted}/"
        return [
            group
            for group in aborting.live_groups()
            if group not in self._foreign
            if group.group_name.startswith(adopted)
            or not group.group_name.startswith(internals.ASIDE)
        ]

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
        if self.store.check([self._key("end")]):
            raise absence_error(f"The round was over before rank {self.rank} began it.")

    def require_sound(self) -> None:
        """Raise unless the results of the collectives so far can be believed."""
        if aborting.may_have_failed_silently(self.own_groups(), lambda: self.interrupted):
            raise absence_error("An NCCL collective timed out or was aborted.")

    def stand_by(self) -> None:
        """As a spare, wait until the round ends or the members fall silent."""
        pulse = Silence(self.store, "pulse")
        while not self.store.check([self._key("end")]) and pulse.seconds() < self.patience:
            time.sleep(self.tick)

    def has_alarm_since(self, first: int) -> bool:
        """As a newcomer, follow the rounds from number `first`, up to one that has an alarm."""
        self.round = max(self.round, first)
        while (end := read(self.store, self._key("end"))) not in (None, _ALARM):
            self.round += 1
        return end == _ALARM

    def admit(self, offer: Offer, ring: LivenessRing) -> None:
        """After an alarm, expect the accepted offer's processes at the roll call."""
        if self.name in offer.joiners:
            self._take_over_rank()
        self._expected = offer.processes
        old, self._liveness = self._liveness, ring
        if old:
            old.close()

    def end_round(self, iteration: int | None) -> int | None:
        """Propose that the round is done at `iteration`, or with `None` raise the alarm.

        The first proposal holds, and is returned. After `None`, call `roll_call`.
        """
        with store_errors():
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
        store, board = self.store, Board(self.store, self._key("roll call"))
        excuses, ring = Silence(store, self._key("connecting")), self._liveness
        assert ring is not None

        def is_due() -> bool:
            is_late = excuses.seconds() > self.patience
            return is_late or ring.known_dead().union(board.notes()).issuperset(self.alive)

        def judge(answered: list[int]) -> list[int]:
            living = set(answered) - ring.known_dead()
            return [rank for rank in self.alive if rank in living]

        with store_errors():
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
            self._expected = {name: r for name, r in self._expected.items() if r in present}
            self.roster = self.roster.followed_by(self._expected)
            self._next_round()
        ring.narrow(self.alive)
        return dict(zip(present, map(json.loads, reports), strict=True))

    def close(self, *, failed: bool) -> None:
        """Leave the run."""
        if self._liveness:
            self._liveness.close()
            with contextlib.suppress(dist.DistError):
                if self.name in self.roster.processes:
                    self.roster.leave(failed=failed)
                # Rank 0 may be the store's host, and the others have yet to read the round's end.
                if self.rank == 0 and self.round:
                    readers = f"{self.round - 1}/read"
                    wait_for_count(self.store, readers, len(self.alive), _LINGER_SECONDS)
        self._closed.set()
        for thread in self._threads:
            thread.join()

    def _take_over_rank(self) -> None:
        withdraw(self._shared, self.rank)  # any request that an earlier process of this rank left
        own_runs.add(self._run)

    def _key(self, name: str) -> str:
        return f"{self.round}/{name}"

    def _propose_end(self, end: str) -> str:
        return self.store.compare_set(self._key("end"), "", end).decode()

    def _next_round(self) -> None:
        self.store.add(self._key("read"), 1)
        self.round += 1

    def _watch(self) -> None:
        store_lost = False
        while not self._closed.wait(self.tick):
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
        store = self.store
        store.add("pulse", int(self.rank in self.needed))
        roster, dead = self.roster, self._liveness.seen_dead if self._liveness else frozenset()
        for rank in dead.intersection(roster.processes.values()):
            roster.note_dead(rank)
        if not self._working:
            return False
        if not dead.isdisjoint(self.needed):
            self._propose_end(_ALARM)
        if read(store, self._key("end")) != _ALARM:
            return False
        withdraw(self._shared, self.rank)
        if aborting.is_connecting(self._working):
            store.add(self._key("connecting"), 1)  # nothing can break that wait, so ask for time
        return True

    def _guard(self) -> None:
        """Hang up on a store that has stopped answering, so that calls to it raise."""
        # Count waits, not seconds: a process that was frozen must not blame the store.
        silent = 0
        while silent < 8 and not self._closed.wait(max(self.patience / 4, self.tick)):
            silent = 0 if self._answered.is_set() else silent + 1
            self._answered.clear()
        if not self._closed.is_set():
            aborting.hang_up(self._shared)


class Silence:
    """How long a counter in the store has stood still."""

    def __init__(self, store: dist.Store, key: str) -> None:
        self._store, self._key, self._count, self._since = store, key, -1, 0.0
        self._changes = 0

    def has_moved(self) -> bool:
        """Whether it has changed since the first look."""
        self.seconds()
        return self._changes > 1

    def seconds(self) -> float:
        now = time.monotonic()
        if (count := self._store.add(self._key, 0)) != self._count:
            self._count, self._since, self._changes = count, now, self._changes + 1
        return now - self._since


@contextlib.contextmanager
def store_errors() -> Iterator[None]:
    try:
        yield
    except dist.DistError as error:
        raise StoreLostError(
            "The host of torch's store is gone or silent, so the ranks cannot regroup. Start the "
            "job again: it resumes from its last checkpoint. To outlive rank 0, host the store in "
            "a process that does not train."
        ) from error
