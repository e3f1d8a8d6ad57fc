"""What a new process does until the run has taken it in place of a lost rank.

It waits until its rank is vacant, and takes that rank's *seat*, which one process holds at a time.
Then it offers to join, with all others that are seated. Every rank connects in the background, a
member accepts the offer between two steps, and the next roll call includes the joiners.
"""

import functools
import json
import logging
import time
import uuid
from collections.abc import Callable, Collection, Iterator, Mapping

from torch.distributed import Store

from pgkit.errors import ConfigError, LayoutError
from pgkit.layout import Layout
from pgkit.recovery.blame import MAX_ATTEMPTS
from pgkit.recovery.errors import RecoveryError
from pgkit.recovery.membership import Membership, Silence, store_errors
from pgkit.recovery.roster import Acceptance, Offer, Roster, read
from pgkit.recovery.starting import ended_error

_log = logging.getLogger("pgkit.recovery")
# A joiner that is silent for this long is passed over. If it was only slow, the run is unharmed.
_SILENT_SECONDS = 3.0


def differences(own: Mapping[str, object], runs: Mapping[str, object]) -> str:
    """The first few terms that differ, in words."""
    names = [name for name in {**own, **runs} if own.get(name) != runs.get(name)]
    return "; ".join(f"{n} is {own.get(n)} here but {runs.get(n)} in the run" for n in names[:4])


def note_call(store: Store, until: int, iteration: int) -> None:
    """A member begins a call of `train`. Its last one, if any, ended at `iteration`."""
    if (last := read(store, "until")) not in (None, str(until)):
        store.compare_set(f"ended/{last}", "", str(iteration))
    store.set("until", str(until))


def finished_call(store: Store, until: int) -> int | None:
    """The step at which the members' call with this `until` ended. `None` if it is their latest."""
    if (latest := read(store, "until")) in (None, str(until)):
        return None
    if (ended := read(store, f"ended/{until}")) is None:
        raise ConfigError(
            f"until is {until} here but {latest} in the run, which goes on without this process. "
            "Make the same calls of train as the others."
        )
    return max(until, int(ended))


class Joiner:
    """Making one checks `terms`, and waits until the run has given up the rank's last process.

    Args:
        choose: The layout for these ranks.
    """

    def __init__(
        self,
        membership: Membership,
        terms: Mapping[str, object],
        choose: Callable[[Collection[int]], Layout],
    ) -> None:
        self._choose = functools.cache(choose)
        self._membership, self._store, self._rank = membership, membership.store, membership.rank
        self._silences: dict[str, Silence] = {}
        self._offers: dict[str, Offer] = {}  # those that it has been in
        self._said: str | None = None
        self._is_seated = False
        with store_errors():
            rosters = Roster.all_of(self._store)
            self._first, membership.roster = rosters[0].processes, rosters[-1]
            self._admitted = {name for roster in rosters for name in roster.processes}
            runs = json.loads(self._store.get("terms"))
            if found := differences(json.loads(json.dumps(terms)), runs):
                raise LayoutError(
                    f"Rank {self._rank} cannot join the run: {found}. Start it with the same "
                    "script and arguments as the others."
                )
            for roster in self._polls():
                if self._is_vacant(roster):
                    break

    def wait(self, until: int) -> Acceptance | None:
        """Wait for the roll call that takes this process. `None` if the run has passed `until`."""
        with store_errors():
            for roster in self._polls():
                offer = roster.offer()
                if offer and offer.name in self._offers:
                    if roster.is_ready(offer):
                        self._say("is connected, and waits for a step to end")
                    if offer.acceptance and self._membership.has_alarm_since(
                        offer.acceptance.round
                    ):
                        return offer.acceptance
                elif finished_call(self._store, until) is not None:
                    return None
                if not (offer and offer.acceptance) and self._take_seat(roster):
                    self._store.add(f"waiting/{self._membership.name}", 1)
                    self._require_few_failures(roster)
                    if offer:
                        self._follow(roster, offer)
                    else:
                        self._propose(roster)
        raise AssertionError("The polls have no end.")

    def _polls(self) -> Iterator[Roster]:
        """The present roster, again and again while the run lasts."""
        membership, pulse = self._membership, Silence(self._store, "pulse")
        while True:
            for roster in membership.roster.later():
                membership.roster = roster
                self._admitted.update(roster.processes)
            if membership.roster.is_deserted() or pulse.seconds() > 2 * membership.patience:
                raise ended_error(self._rank)
            yield membership.roster
            time.sleep(membership.tick)

    def _is_vacant(self, roster: Roster) -> bool:
        """False while the run has yet to notice that the rank's last process is lost."""
        holders = [name for name, rank in self._present(roster).items() if rank == self._rank]
        if holders and self._silence(f"beat/{holders[0]}").has_moved():
            raise self._twice_error("is alive in the run")
        return not holders

    def _take_seat(self, roster: Roster) -> bool:
        if not self._is_vacant(roster):
            return False
        key, name = f"seat/{self._rank}", self._membership.name
        holder = self._store.compare_set(key, "", name).decode()
        if holder != name and (self._is_seated or holder not in self._admitted):
            beat = self._silence(f"beat/{holder}")
            if self._is_seated or beat.has_moved():
                raise self._twice_error("has another new process, which is joining the run")
            if beat.seconds() < _SILENT_SECONDS:
                return False
        self._is_seated = self._store.compare_set(key, holder, name).decode() == name
        return self._is_seated

    def _present(self, roster: Roster) -> dict[str, int]:
        """The roster's processes, without the spares that are lost."""
        members, patience = set(self._layout_of(roster.processes).ranks), self._membership.patience
        return {
            name: rank
            for name, rank in roster.processes.items()
            if rank in members
            or not (roster.is_dead(rank) or self._silence(f"beat/{name}").seconds() > patience)
        }

    def _layout_of(self, processes: Mapping[str, int]) -> Layout:
        return self._choose(frozenset(processes.values()))

    def _propose(self, roster: Roster) -> None:
        """Offer to join if the layout gains from it, or is whole and has lost a spare."""
        present = self._present(roster)
        vacant = set(self._first.values()).difference(present.values())
        seats = {read(self._store, f"seat/{rank}"): rank for rank in sorted(vacant)}
        joiners = {name: rank for name, rank in seats.items() if name and self._is_waiting(name)}
        if self._membership.name not in joiners:
            return
        processes = present | joiners
        before, after, whole = map(self._layout_of, (roster.processes, processes, self._first))
        if _sizes(before) == _sizes(after) != _sizes(whole):
            self._say("waits for more new processes, to fill a replica")
            return
        carriers = sorted({*before.ranks, *after.ranks})
        roster.propose(Offer(uuid.uuid4().hex, joiners, processes, after.to_dict(), carriers))

    def _follow(self, roster: Roster, offer: Offer) -> None:
        """Stand by an offer, or withdraw it if one of its processes has gone."""
        if offer.processes.keys() - offer.joiners.keys() - self._present(roster).keys():
            roster.withdraw(offer)
            return
        for name, rank in offer.joiners.items():
            is_silent = self._silence(f"waiting/{name}").seconds() > _SILENT_SECONDS
            if is_silent or read(self._store, f"seat/{rank}") != name:
                roster.withdraw(offer)
                return
        if self._membership.name in offer.joiners and offer.name not in self._offers:
            self._offers[offer.name] = offer
            roster.note_ready(offer)

    def _is_waiting(self, name: str) -> bool:
        if name in self._admitted:
            return False
        silence = self._silence(f"waiting/{name}")
        return silence.has_moved() and silence.seconds() < _SILENT_SECONDS

    def _require_few_failures(self, roster: Roster) -> None:
        found = (read(roster.store_of(offer), "failure") for offer in self._offers.values())
        if len(failures := list(filter(None, found))) >= MAX_ATTEMPTS:
            raise RecoveryError(
                f"Rank {self._rank} failed {len(failures)} times to join the run, which goes on "
                f"without it. {failures[-1]}"
            )

    def _say(self, state: str) -> None:
        if state != self._said:
            self._said = state
            _log.info("Rank %d %s.", self._rank, state)

    def _silence(self, key: str) -> Silence:
        if key not in self._silences:
            self._silences[key] = Silence(self._store, key)
        return self._silences[key]

    def _twice_error(self, state: str) -> RecoveryError:
        return RecoveryError(
            f"Rank {self._rank} {state}, so this process cannot join. Start one process for each "
            "lost rank, with that rank's RANK, once the old process has ended."
        )


def _sizes(layout: Layout) -> tuple[int, ...]:
    return layout.world_size, layout.tp, layout.pp, layout.cp, layout.ep, layout.expt_tp
