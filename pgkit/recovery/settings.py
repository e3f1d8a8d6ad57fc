"""What the user has given to the trainer, and to one call of `train`."""

import os
from collections.abc import Callable, Collection, Mapping
from typing import Any, Literal

import attrs
import torch

from pgkit.collections import ProcessGroupCollection
from pgkit.collections.backends import checked_backend, current_gpu, runs_on_nccl
from pgkit.layout import Layout
from pgkit.recovery.errors import RankLostError
from pgkit.recovery.replica import Batches, Build
from pgkit.recovery.shrinking import largest_layout
from pgkit.training import StepResult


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
    options: Any

    def layout_on(self, ranks: Collection[int]) -> Layout:
        return largest_layout(self.layout, ranks, self.fits)

    def create(self, layout: Layout, timeout: float) -> ProcessGroupCollection:
        return ProcessGroupCollection.create(
            layout, backend=self.backend, timeout=timeout, options=self.options
        )

    def device(self) -> torch.device:
        """Where this thread's collections have their models."""
        on_gpu = runs_on_nccl(checked_backend(self.backend)) and torch.cuda.is_available()
        return current_gpu() if on_gpu else torch.device("cpu")


@attrs.frozen
class TrainCall:
    """The arguments of one call of `train`."""

    batches: Batches
    until: int
    after_step: Callable[[int, StepResult], object] | None
    on_rank_lost: Callable[[RankLostError], object] | None
    step_options: Mapping[str, Any]
