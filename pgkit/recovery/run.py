"""The loop: train through a round and, if it ends in an alarm, regroup for the next."""

import gc
import logging
import math
import os
import time
import traceback
from collections.abc import Callable, Mapping
from typing import Any, Literal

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
from pgkit.recovery.errors import RankLostError
from pgkit.recovery.membership import Membership
from pgkit.recovery.plan import RankReport, StateSource, choose_source
from pgkit.recovery.replica import Batches, Build, HostState, Replica, transfer
from pgkit.recovery.shrinking import largest_layout
from pgkit.training import StepResult
from pgkit.upstream.torch import aborting

_log = logging.getLogger("pgkit.recovery")
_SourceKind = Literal["replicas", "checkpoint", "start"]


@attrs.frozen
class Recovery:
    """One recovery, as this rank saw it.

    Attributes:
        lost: The ranks lost since the one before. Empty if a slow rank answered in time.
        layout: The layout that training went on with.
        source: Where the state came from. `"start"` means that there was no checkpoint yet.
        iteration: How many steps that state had had.
        seconds: From the first error on this rank until it was ready to train.
    """

    lost: tuple[int, ...]
    layout: Layout
    source: _SourceKind
    iteration: int
    seconds: float


@attrs.frozen
class RunSettings:
    layout: Layout
    build: Build
    checkpoints: str | os.PathLike[str] | None
    save_every: int | None
    keep: int | None
    fits: Callable[[Layout], bool] | None
    backend: str | None
    vocab_size: int | None
    hyperparameters: Literal["saved", "own"] | None


@attrs.frozen
class TrainCall:
    """The arguments of one call of `train`."""

    batches: Batches
    until: int
    after_step: Callable[[int, StepResult], object] | None
    on_rank_lost: Callable[[RankLostError], object] | None
    step_options: Mapping[str, Any]


class Run:
    """One rank's side of a run. Every survivor has the same `layouts` and `_source`."""

    def __init__(self, settings: RunSettings, membership: Membership) -> None:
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

    def train(self, job: TrainCall) -> None:
        if self._left:
            raise self._left
        while not self._round(job):
            pass

    def close(self) -> None:
        if not self.closed:
            self.closed = True
            self.iteration = self.replica.iteration if self.replica else self.iteration
            try:
                self._dismantle()
            finally:
                self._snapshot = None
                self._membership.close()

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
        try:
            if (reached := membership.end_round(reached)) is not None:
                self.iteration, self._healthy = reached, error is None
                if bug:  # a spare's, which came after the members had finished
                    raise bug
                return True
            self._alarmed_at = self._alarmed_at or time.monotonic()
            membership.abort_groups()
            before = membership.alive
            reports = self._roll_call(error, own_fault=bug is not None)
            if self._left:
                raise self._left
            lost = tuple(rank for rank in before if rank not in reports)
            self._plan(reports, lost)
        except Exception as reason:
            self._left = reason
            raise
        if lost:
            # A bug that came with the loss will come again without one.
            loss = RankLostError(f"Lost rank {describe_ranks(lost)}.", lost)
            loss.__cause__ = error
            traceback.clear_frames(error.__traceback__ if error else None)  # they hold the model
            if job.on_rank_lost and not self._bug:
                self._tell_of(loss, job.on_rank_lost)
        elif fatal := bug or blame.fatal_error(reports, error, self._attempts):
            self._attempts = 0
            raise fatal
        return False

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
        """The iteration that all members have reached. `None` on a spare."""
        if self._must_form:
            self._form()
        if (replica := self.replica) is None:
            self._membership.stand_by()
            return None
        collective = Collective.of(replica.groups)
        collective.require_same_number("begin training", "until", lambda: job.until)
        self._settle(replica, job)
        while replica.iteration < job.until:
            replica.step(job.batches, job.step_options, self._membership.require_sound)
            self._settle(replica, job)
        self._wait_for_members(replica.groups)
        return replica.iteration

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
        if membership.rank in layout.ranks:
            backend, timeout = self._settings.backend, membership.patience
            self._groups = ProcessGroupCollection.create(layout, backend=backend, timeout=timeout)
            members_of(self._groups).is_watched = True
            self.replica = Replica(self._groups, self._settings.build, len(self.layouts) - 1)
            self._fewest_rows = min(self._fewest_rows, self.replica.unexplained_rows)
        ranks = sorted(self._needed())
        if source and membership.rank in ranks:
            iteration, timeout = source.version.iteration, membership.patience
            spent.append(transfer(self._snapshot, self.replica, ranks, iteration, timeout))
        membership.free_in_background(spent)
        if replica := self.replica:
            origin: _SourceKind = "replicas" if source else self._load(replica)
            membership.require_sound()
            replica.intact = True
            if source and source.result:
                replica.result, replica.settled = StepResult(**source.result), source.settled
            self._wait_for_members(replica.groups)
            self._note_recovery(origin, replica.iteration)
        self._snapshot, self._must_form, self._lost, self._alarmed_at = None, False, [], None
        membership.needed = self._needed()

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
        own = RankReport(tuple(filter(None, held)), iteration, describe(error), own_fault)
        answers = self._membership.roll_call(attrs.asdict(own))
        return {rank: RankReport.from_dict(answer) for rank, answer in answers.items()}

    def _plan(self, reports: Mapping[int, RankReport], lost: tuple[int, ...]) -> None:
        self._lost += lost
        self._source, self._must_form = choose_source(reports, self.layouts), True
        furthest = max(report.iteration or 0 for report in reports.values())
        if lost or furthest > self._furthest:
            self._attempts, self._furthest = 0, furthest
        if not lost:
            self._attempts += 1
        layout = self.layouts[-1]
        try:
            if lost:
                layout = largest_layout(self._settings.layout, reports, self._settings.fits)
        except LayoutError as error:
            raise RankLostError(
                f"Lost rank {describe_ranks(lost)}, which leaves rank {describe_ranks(reports)}. "
                f"{error} A new job resumes from the last checkpoint.",
                lost,
            ) from None
        except Exception as error:  # from `fits`. Without the new layout, this rank cannot go on.
            self._bug = self._left = error
        self.layouts.append(layout)

    def _note_recovery(self, origin: _SourceKind, iteration: int) -> None:
        if self._alarmed_at is None:
            return
        layout, seconds = self.layouts[-1], time.monotonic() - self._alarmed_at
        self.recoveries.append(Recovery(tuple(self._lost), layout, origin, iteration, seconds))
        if self._membership.rank == layout.ranks[0]:
            lost = describe_ranks(sorted(self._lost)) or "none"
            message = "Ranks lost: %s. Going on with %r from iteration %d (%s), after %.2f s."
            _log.warning(message, lost, layout, iteration, origin, seconds)
