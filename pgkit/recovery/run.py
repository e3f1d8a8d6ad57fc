"""The loop: train through a round and, if it ends in an alarm, regroup for the next."""

import contextlib
import gc
import logging
import math
import time
import traceback
from collections.abc import Callable, Iterator, Mapping
from typing import Literal

import attrs
import torch
import torch.distributed as dist

from pgkit.checkpoint import NoCheckpointError, load_checkpoint, save_checkpoint
from pgkit.collections import ProcessGroupCollection
from pgkit.collections.collection import close_collection, members_of
from pgkit.collections.collective import Collective
from pgkit.collections.failures import describe, is_from_waiting
from pgkit.errors import LayoutError
from pgkit.layout import Layout
from pgkit.layout.ranks import describe_ranks
from pgkit.recovery import blame
from pgkit.recovery.door import Door
from pgkit.recovery.errors import RankLostError
from pgkit.recovery.joining import Joiner, finished_call, note_call
from pgkit.recovery.membership import Membership, store_errors
from pgkit.recovery.plan import RankReport, StateSource, choose_source
from pgkit.recovery.rehearsal import publish_build, rehearse
from pgkit.recovery.replica import Carrier, HostState, Replica, transfer
from pgkit.recovery.settings import RunSettings, TrainCall
from pgkit.recovery.trial import compared_batches
from pgkit.training import StepResult
from pgkit.upstream.torch import aborting, internals

_log = logging.getLogger("pgkit.recovery")
_SourceKind = Literal["replicas", "checkpoint", "start"]


@attrs.frozen
class Recovery:
    """One recovery or join, as this rank saw it.

    Attributes:
        lost: The ranks lost since the one before. Empty if a slow rank answered in time.
        layout: The layout that training went on with.
        source: Where the state came from. `"start"` means that there was no checkpoint yet.
        iteration: How many steps that state had had.
        seconds: From the first error on this rank, or its stop for a join, until it was ready to
            train.
        joined: The ranks whose new processes were taken in.
    """

    lost: tuple[int, ...]
    layout: Layout
    source: _SourceKind
    iteration: int
    seconds: float
    joined: tuple[int, ...] = ()


class Run:
    """One rank's side of a run. Every survivor has the same `layouts` and `_source`."""

    def __init__(
        self, settings: RunSettings, membership: Membership, terms: Mapping[str, object]
    ) -> None:
        self._settings, self._membership = settings, membership
        self.layouts = [settings.layout]
        self.replica: Replica | None = None
        self.iteration, self.closed = 0, False
        self.recoveries: list[Recovery] = []
        self._groups: ProcessGroupCollection | None = None
        self._snapshot: HostState | None = None
        self._source: StateSource | None = None
        self._must_form, self._healthy = True, True
        self._left: Exception | None = None  # why this rank is out of the run
        self._bug: Exception | None = None  # raised between rounds; the next one reports it
        self._lost: list[int] = []
        self._alarmed_at: float | None = None
        self._attempts, self._furthest = 0, -1
        self._fewest_rows = math.inf  # the smallest padded vocabulary that `build` has made
        self._joined: set[int] = set()  # since a layout was last formed
        self._door = Door(membership, settings)
        self._joiner: Joiner | None = None  # until this process has answered a roll call
        self._is_new, self._has_rehearsed = membership.is_newcomer, False  # until it has formed
        self._on_trial = self._is_new  # until it has finished a step, or has become a spare
        self._is_trial = False  # whether any member is on trial
        if self._is_new:
            with self._leaving_on_error():
                self._joiner = Joiner(membership, terms, settings.layout_on)

    def train(self, job: TrainCall) -> None:
        if self._left:
            raise self._left
        self._door.device = self._settings.device()
        if self._is_new and (reached := self._join(job)) is not None:
            self.iteration = reached
            return
        if self._membership.rank in self.layouts[-1].ranks:  # a spare may be some calls behind
            with store_errors():
                note_call(self._membership.store, job.until, self.iteration)
        while not self._round(job):
            pass

    def close(self) -> None:
        if not self.closed:
            self.closed = True
            self.iteration = self.replica.iteration if self.replica else self.iteration
            try:
                self._door.close()
                self._dismantle()
            finally:
                self._snapshot = None
                self._membership.close(failed=not self._healthy)

    @contextlib.contextmanager
    def _leaving_on_error(self) -> Iterator[None]:
        """A new process keeps its errors to itself. To the others it has died."""
        try:
            yield
        except BaseException:
            self.close()
            raise

    def _join(self, job: TrainCall) -> int | None:
        """Wait to be taken in. If the others have finished this call, the step that it ended at."""
        settings, store = self._settings, self._membership.store
        with self._leaving_on_error():
            if not self._has_rehearsed:
                rehearse(store, settings)
                self._has_rehearsed = True
            if self._joiner and (acceptance := self._joiner.wait(job.until)):
                self._joiner, self._fewest_rows = None, acceptance.fewest_rows
                self.layouts = list(map(Layout.from_dict, acceptance.layouts))
                self._regroup(job, None, None)
            with store_errors():
                return finished_call(store, job.until)

    def _round(self, job: TrainCall) -> bool:
        """Work until the job is done or there is an alarm, and return whether it is done."""
        membership, error, reached = self._membership, None, None
        self._healthy = False
        if self._bug:
            error, secondary, self._bug = self._bug, False, None
        else:
            with membership.watching(self._needed()):
                try:
                    reached = self._work(job)
                except Exception as caught:
                    error = caught
                secondary = membership.interrupted or is_from_waiting(error)
        bug = None if secondary else error
        if bug and self._on_trial:
            self.close()
            raise bug
        try:
            if (reached := membership.end_round(reached)) is not None:
                self.iteration, self._healthy = reached, error is None
                if bug:  # a spare's, which came after the members had finished
                    raise bug
                return True
        except Exception as reason:
            self._left = reason
            raise
        self._regroup(job, error, bug)
        return False

    def _regroup(self, job: TrainCall, error: Exception | None, bug: Exception | None) -> None:
        """After an alarm, find out who is there and plan the next round."""
        membership = self._membership
        try:
            self._alarmed_at = self._alarmed_at or time.monotonic()
            membership.abort_groups()
            self._joined.update(self._door.shut())
            before = membership.alive
            reports = self._roll_call(error, own_fault=bug is not None)
            if self._left:
                raise self._left
            absent = tuple(rank for rank in before if rank not in reports)
            lost = tuple(rank for rank in absent if rank not in self._joined)
            self._plan(reports, absent, lost)
        except Exception as reason:
            self._left = reason
            raise
        if absent:
            # A bug that came with the loss will come again without one.
            loss = RankLostError(f"Lost rank {describe_ranks(absent)}.", lost)
            loss.__cause__ = error
            traceback.clear_frames(error.__traceback__ if error else None)  # they hold the model
            if lost and job.on_rank_lost and not self._bug:
                self._tell_of(loss, job.on_rank_lost)
        elif fatal := bug or blame.fatal_error(reports, error, self._attempts):
            self._attempts = 0
            if self._on_trial:
                self.close()
            # If a joiner may be to blame, it leaves. A bug will come again without it.
            if self._on_trial or not any(report.is_new for report in reports.values()):
                raise fatal

    def _tell_of(
        self, loss: RankLostError, on_rank_lost: Callable[[RankLostError], object]
    ) -> None:
        try:
            on_rank_lost(loss)
        except Exception as error:
            if error is loss:  # the way to leave `train`, which is this rank's own choice
                raise
            self._bug = error

    def _needed(self) -> frozenset[int]:
        holders = self._source.ranks if self._source and self._must_form else ()
        return frozenset((*self.layouts[-1].ranks, *holders))

    def _work(self, job: TrainCall) -> int | None:
        """The iteration that all members have reached. `None` on a spare, or to admit joiners."""
        if self._must_form:
            self._form()
        if (replica := self.replica) is None:
            self._membership.stand_by()
            return None
        collective = Collective.of(replica.groups)
        collective.require_same_number("begin training", "until", lambda: job.until)
        self._settle(replica, job)
        while replica.iteration < job.until:
            if self._door.must_stop(replica.iteration, self.layouts, self._fewest_rows):
                self._stop_for_joiners(replica)
                return None
            batches = job.batches
            if self._is_trial:
                batches = compared_batches(job, replica.groups, self._on_trial)
            replica.step(batches, job.step_options, self._membership.require_sound)
            self._settle(replica, job)
            if self._is_trial:
                self._wait_for_members(replica.groups)
                self._snapshot, self._is_trial, self._on_trial = None, False, False
        self._wait_for_members(replica.groups)
        return replica.iteration

    def _stop_for_joiners(self, replica: Replica) -> None:
        """Return once every member holds the whole of this step, so that an alarm costs none."""
        self._alarmed_at = time.monotonic()
        replica.view.read(changes=())
        self._membership.require_sound()
        replica.gathered = True
        self._wait_for_members(replica.groups)

    def _settle(self, replica: Replica, job: TrainCall) -> None:
        """Run the last step's `after_step`, then its save, so a checkpoint proves that both ran."""
        if replica.settled or replica.result is None:
            return
        directory, every = self._settings.checkpoints, self._settings.save_every
        done = replica.iteration
        if job.after_step:
            job.after_step(done - 1, replica.result)
        if directory is not None and (done == job.until or (every and done % every == 0)):
            state = (replica.model, replica.optimizer, replica.scheduler)
            save_checkpoint(
                directory, done, *state, keep=self._settings.keep, groups=replica.groups
            )
        replica.settled = True

    def _form(self) -> None:
        """Leave the old layout for the latest. The snapshot is kept until all have their state."""
        membership, layout, source = self._membership, self.layouts[-1], self._source
        self._keep(source)
        spent = aborting.on_gloo(membership.own_groups())
        self._dismantle()
        gc.collect()  # the old model lives in reference cycles, and the new one needs its memory
        membership.require_no_alarm()
        groups, carrier = self._door.take()
        try:
            if membership.rank in layout.ranks:
                self._build(groups or self._settings.create(layout, membership.patience))
            if source and membership.rank in (ranks := sorted(self._needed())):
                carrier = carrier or Carrier(ranks, membership.patience)
                transfer(self._snapshot, self.replica, carrier, source.version.iteration)
        except BaseException:
            if carrier:
                carrier.close(abort=True)
            raise
        if carrier:
            carrier.close(abort=False)
            spent.append(carrier.group)
            del carrier
        membership.free_in_background(spent)
        if replica := self.replica:
            origin: _SourceKind = "replicas" if source else self._load(replica)
            membership.require_sound()
            replica.intact = True
            if source and source.result:
                replica.result, replica.settled = StepResult(**source.result), source.settled
            self._wait_for_members(replica.groups)
            self._note_recovery(origin, replica.iteration)
        if not (replica and self._is_trial):  # a joiner that fails its trial takes a part with it
            self._snapshot, self._on_trial = None, False
        self._must_form, self._lost, self._alarmed_at = False, [], None
        self._joined, self._is_new = set(), False
        membership.needed = self._needed()

    def _build(self, groups: ProcessGroupCollection) -> None:
        self._groups, members_of(groups).is_watched = groups, True
        self.replica = Replica(groups, self._settings.build, len(self.layouts) - 1)
        self._fewest_rows = min(self._fewest_rows, self.replica.unexplained_rows)
        if groups.layout == self._settings.layout and not self._is_new:
            publish_build(self._membership.store, self.replica)

    def _keep(self, source: StateSource | None) -> None:
        """Copy this rank's part of `source` into `_snapshot`, and drop any other snapshot."""
        wanted = source and source.version
        if self._snapshot and self._snapshot.holding.version != wanted:
            self._snapshot = None
        if self.replica and (held := self.replica.holding()) and held.version == wanted:
            self._snapshot = self.replica.snapshot(held)

    def _dismantle(self) -> None:
        groups, self._groups, self.replica = self._groups, None, None
        if groups is not None:
            if not self._healthy:
                self._membership.abort_groups()
            close_collection(groups, abort=not self._healthy)

    def _load(self, replica: Replica) -> _SourceKind:
        if (directory := self._settings.checkpoints) is None:
            return "start"
        state = (replica.model, replica.optimizer, replica.scheduler)
        try:
            replica.iteration = load_checkpoint(
                directory,
                *state,
                groups=replica.groups,
                vocab_size=self._vocab_size(replica),
                hyperparameters=self._settings.hyperparameters,
                all_extras=True,  # it uses none, so it need not know whose is whose
            ).iteration
        except NoCheckpointError:
            return "start"
        return "checkpoint"

    def _vocab_size(self, replica: Replica) -> int | None:
        """The given size, or the fewest rows on any layout so far. Further rows are padding."""
        if self._settings.vocab_size is not None or len(self.layouts) == 1:
            return self._settings.vocab_size
        collective = Collective.of(replica.groups)
        (negated,) = collective.maxima("size the vocabulary", lambda: [-self._fewest_rows])
        return None if math.isinf(fewest := -max(negated)) else int(fewest)

    def _wait_for_members(self, groups: ProcessGroupCollection) -> None:
        dist.all_reduce(torch.zeros(1, device=groups.device), group=members_of(groups).group())
        self._membership.require_sound()

    def _roll_call(self, error: Exception | None, own_fault: bool) -> dict[int, RankReport]:
        kept = self._snapshot.holding if self._snapshot else None
        held = (kept, self.replica.holding() if self.replica else None)
        iteration = self.replica.iteration if self.replica else None
        holdings = tuple(filter(None, held))
        own = RankReport(holdings, iteration, describe(error), own_fault, self._on_trial)
        answers = self._membership.roll_call(attrs.asdict(own))
        return {rank: RankReport.from_dict(answer) for rank, answer in answers.items()}

    def _plan(
        self, reports: Mapping[int, RankReport], absent: tuple[int, ...], lost: tuple[int, ...]
    ) -> None:
        """The `absent` are the `lost`, and joiners that never came to train."""
        self._lost += lost
        self._joined.difference_update(absent)
        tried = {rank: report for rank, report in reports.items() if absent or not report.is_new}
        # After an alarm without a loss the joiners may leave, so their state is the last resort.
        self._source = choose_source(tried, self.layouts) or choose_source(reports, self.layouts)
        self._must_form = True
        has_changed = bool(absent or self._door.prepared)
        furthest = max(report.iteration or 0 for report in reports.values())
        if has_changed or furthest > self._furthest:
            self._attempts, self._furthest = 0, furthest
        layout = self.layouts[-1]
        try:
            if has_changed:
                internals.unbind_world()
                layout = self._settings.layout_on(reports)
            else:
                self._attempts += 1
        except LayoutError as error:
            raise RankLostError(
                f"Lost rank {describe_ranks(lost)}, which leaves rank {describe_ranks(reports)}. "
                f"{error} A new job resumes from the last checkpoint.",
                lost,
            ) from None
        except Exception as error:  # from `fits`. Without the new layout, this rank cannot go on.
            self._bug = self._left = error
        self.layouts.append(layout)
        self._is_trial = any(reports[rank].is_new for rank in reports if rank in layout.ranks)
        prepared = self._door.prepared
        if prepared and (absent or prepared.offer.carriers != sorted(self._needed())):
            self._door.discard_prepared()

    def _note_recovery(self, origin: _SourceKind, iteration: int) -> None:
        if self._alarmed_at is None:
            return
        layout, seconds = self.layouts[-1], time.monotonic() - self._alarmed_at
        lost, joined = tuple(self._lost), tuple(sorted(self._joined))
        self.recoveries.append(Recovery(lost, layout, origin, iteration, seconds, joined))
        if self._membership.rank == layout.ranks[0]:
            _log.warning(
                "Lost: %s. Joined: %s. Going on with %r from iteration %d (%s), after %.2f s.",
                *(describe_ranks(sorted(ranks)) or "none" for ranks in (lost, joined)),
                *(layout, iteration, origin, seconds),
            )
