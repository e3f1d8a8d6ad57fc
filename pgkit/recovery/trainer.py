"""`ResilientTrainer`."""

import contextlib
import copy
import os
from collections.abc import Callable, Iterable, Mapping
from datetime import timedelta
from typing import Any, Literal, Self

import torch.distributed as dist

from pgkit.arguments import as_count, as_directory, as_timeout, require_functions, require_layout
from pgkit.collections import ProcessGroupCollection
from pgkit.collections.backends import checked_backend
from pgkit.collections.options import read_options, read_yaml
from pgkit.errors import ConfigError, GroupError, LayoutError, PgkitError
from pgkit.layout import Layout
from pgkit.layout.ranks import describe_ranks, placement, spans
from pgkit.protocols import LossFn, OutputFn
from pgkit.recovery.errors import RankLostError
from pgkit.recovery.membership import Membership
from pgkit.recovery.replica import Batches, Build
from pgkit.recovery.run import Recovery, Run
from pgkit.recovery.settings import RunSettings, TrainCall
from pgkit.recovery.starting import START_TIMEOUT, prepare_world, require_real_peers
from pgkit.training import StepResult


class ResilientTrainer:
    """Trains a model, and goes on without the ranks that die or stall.

    Each of the layout's ranks and each spare makes one, with the same arguments. If
    `torch.distributed` is not initialised, it does that from the environment, in a way that is safe
    after a `torchrun` restart; then every rank of the world must make one. A process that is
    started in place of a lost rank makes one too, and joins the run in `train`.

    ```python
    with ResilientTrainer(layout, build, "checkpoints", save_every=100) as trainer:
        trainer.train(global_batch, until=1000)
    ```

    Args:
        layout: The layout to begin on.
        build: `build(groups)` seeds `groups.rng` and returns `(model, optimizer)`, or `(model,
            optimizer, scheduler)`, for `groups.layout`. It is called again for each new layout.
            The scheduler, an `OptimizerParamScheduler`, advances by 1 with each step.
        checkpoints: A directory that all ranks see. Training resumes from the latest checkpoint in
            it. Without one, state that is lost is trained again from step 0.
        save_every: Steps between checkpoints. One is also saved at the end of `train`.
        keep: How many checkpoints to keep. The default is all.
        timeout: Seconds or a `timedelta`, from a rank's stall until the others go on without it.
            Make it more than twice the longest step, save or build.
        spares: Further ranks, which wait until a layout needs them.
        fits: As in `largest_layout`, which chooses each new layout.
        backend: As in `ProcessGroupCollection.create`. A default group made here has it too, and
            by default NCCL if there is a GPU, else gloo.
        options: As in `ProcessGroupCollection.create`, for every layout. A file is read once.
        vocab_size: As in `load_checkpoint`, for a checkpoint that an earlier job saved on another
            TP size.
        hyperparameters: As in `load_checkpoint`, if `build` has changed them since an earlier job.
    """

    def __init__(
        self,
        layout: Layout,
        build: Build,
        checkpoints: str | os.PathLike[str] | None = None,
        *,
        save_every: int | None = None,
        keep: int | None = None,
        timeout: timedelta | float = 600.0,
        spares: Iterable[int] = (),
        fits: Callable[[Layout], bool] | None = None,
        backend: str | None = None,
        options: Mapping[str, Mapping[str, object]] | str | os.PathLike[str] | None = None,
        vocab_size: int | None = None,
        hyperparameters: Literal["saved", "own"] | None = None,
    ) -> None:
        require_layout("layout", layout)
        require_functions("build", build=build, fits=fits)
        if save_every is not None:
            save_every = as_count("save_every", save_every, 1)
            if checkpoints is None:
                raise ConfigError(f"save_every={save_every} needs a directory. Pass checkpoints=.")
        keep = None if keep is None else as_count("keep", keep, 1)
        checkpoints = None if checkpoints is None else as_directory(checkpoints)
        seconds = as_timeout(START_TIMEOUT if timeout is None else timeout).total_seconds()
        if not isinstance(spares, Iterable):
            raise ConfigError(f"spares={spares!r} is not a list. Give their ranks, like [8, 9].")
        ranks = sorted(placement([*layout.ranks, *spares]))

        prepare_world(backend, seconds)
        if dist.get_rank() not in ranks or ranks[-1] >= dist.get_world_size():
            raise LayoutError(
                f"The layout and the spares are ranks {describe_ranks(ranks)}, and this is rank "
                f"{dist.get_rank()} of {dist.get_world_size()}. Fit the layout to the world, and "
                "list ranks that are left over as spares=."
            )
        require_real_peers(ranks)
        terms = layout.to_dict() | {
            "ranks": spans(layout.ranks),
            "checkpoints": str(checkpoints),
            "save_every": save_every,
            "timeout": seconds,
            "the world's size": dist.get_world_size(),
            "the ranks with the spares": spans(ranks),
            "backend=": checked_backend(backend),
        }
        try:
            given = read_yaml(options) if isinstance(options, str | os.PathLike) else options
            terms |= read_options(given).terms()
        except ConfigError as error:  # a file may be missing on one node, and the others must hear
            # A peer with the same error may leave while gloo still connects this rank.
            with contextlib.suppress(PgkitError, RuntimeError):
                terms["the error in options"] = str(error)
                Membership(ranks, terms, seconds).close(failed=True)
            raise
        settings = RunSettings(
            layout,
            build,
            checkpoints,
            save_every,
            keep,
            fits,
            backend,
            vocab_size,
            hyperparameters,
            copy.deepcopy(given),
        )
        self._run = Run(settings, Membership(ranks, terms, seconds), terms)

    def train(
        self,
        batches: Batches,
        until: int,
        *,
        after_step: Callable[[int, StepResult], object] | None = None,
        on_rank_lost: Callable[[RankLostError], object] | None = None,
        loss_fn: LossFn | None = None,
        output_fn: OutputFn | None = None,
        temperature: float = 1.0,
        entropy: bool = False,
        reduction: str = "token_mean",
    ) -> None:
        """Train until `until` steps are done. All ranks call it, and it returns on spares too.

        An error in your own code is raised on every rank: as it is where it arose, and as a
        `RecoveryError` that quotes it elsewhere.

        Args:
            batches: `batches(step)` gives the whole global batch of a step, counted from 0, as a
                list of `train_step`'s microbatches. It must give the same on every rank and every
                time. Each replica takes its share, unless `pack` has dealt them on `self.groups`.
                A list of such lists is one `forward_backward` each, and one `optimizer_step`.
            until: Counted from the start of the run, not from the checkpoint.
            after_step: `after_step(step, result)` runs on every member, before the save. It may use
                the collection, to evaluate or audit. After a loss it may see a step again.
            on_rank_lost: Runs on every survivor, before it recovers. If it raises the error that
                it is given, so does `train` on that rank, and another call of `train` recovers.
            loss_fn: As in `train_step`.
            output_fn: As in `train_step`.
            temperature: As in `train_step`.
            entropy: As in `train_step`.
            reduction: As in `train_step`.

        Raises:
            RankLostError: No layout fits on the ranks that are left.
            EvictedError: This rank stalled, and the others went on.
            StoreLostError: The host of torch's store is lost.
            RecoveryError: Another rank's code raised, or collectives fail though no rank is lost.
                On a new process: its rank is taken, or the run has ended.
            ConfigError: On a new process, if its build, batches or `until` are not the run's.
        """
        if self._run.closed:
            raise GroupError("This trainer is closed. Make a new one.")
        options: dict[str, object] = {"loss_fn": loss_fn, "output_fn": output_fn}
        hooks = {"after_step": after_step, "on_rank_lost": on_rank_lost}
        require_functions("batches", batches=batches, **hooks, **options)
        options |= {"temperature": temperature, "entropy": entropy, "reduction": reduction}
        until = as_count("until", until, 0)
        self._run.train(TrainCall(batches, until, after_step, on_rank_lost, options))

    @property
    def layout(self) -> Layout:
        """The present layout."""
        return self._run.layouts[-1]

    @property
    def iteration(self) -> int:
        """How many steps are done, skipped ones too. A spare learns it when `train` returns."""
        return self._run.replica.iteration if self._run.replica else self._run.iteration

    @property
    def groups(self) -> ProcessGroupCollection | None:
        """The present collection. `None` on a spare and before `train`, as the next three are."""
        return self._run.replica.groups if self._run.replica else None

    @property
    def model(self) -> Any:
        """The present model. Each recovery replaces it, so keep no reference to it."""
        return self._run.replica and self._run.replica.model

    @property
    def optimizer(self) -> Any:
        """The present optimizer."""
        return self._run.replica and self._run.replica.optimizer

    @property
    def scheduler(self) -> Any:
        """The present scheduler, if `build` returns one."""
        return self._run.replica and self._run.replica.scheduler

    @property
    def recoveries(self) -> tuple[Recovery, ...]:
        """Those that this rank has finished as a member."""
        return tuple(self._run.recoveries)

    def close(self) -> None:
        """Close the collection and leave the run. A second call does nothing."""
        self._run.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
