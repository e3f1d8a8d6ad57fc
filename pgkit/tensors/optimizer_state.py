"""An optimizer's whole state, as `ModelView` hands it out to be read or written.

The tensor of such a shard may work out its values as they are copied, from a narrower form. So only
slice it, and use `copy_` either way, `zero_` and `to`. Use its memory only if it `is_contiguous()`.
"""

import contextlib
from collections.abc import Container, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from pgkit.tensors.kinds import kind_of
from pgkit.tensors.optimizer import first_state_apart, optimizer_shards
from pgkit.tensors.optimizer_settings import load_optimizer_settings
from pgkit.tensors.shard import Shard
from pgkit.upstream.megatron.optimizers import slots_by_optimizer


class OptimizerState(NamedTuple):
    """This rank's part of what the next step would start from.

    Attributes:
        shards: Live views of the master weights and moments.
        settings: A copy of the step counts, group settings and loss scale, for `merge_settings`.
    """

    shards: list[Shard]
    settings: dict[str, Any]


class OptimizerTarget:
    """A place for an optimizer's whole state, for one write. Making it does not change the next
    step, and refuses an optimizer that pgkit cannot map.

    Attributes:
        shards: The master weights and moments, to plan with, and to fill inside `writing`.
    """

    def __init__(
        self, optimizer: object, weights: Sequence[Shard], device: torch.device | None
    ) -> None:
        self._optimizer, self._weights = optimizer, weights
        with first_state_apart(optimizer) as self._put_first_state:
            self.shards = optimizer_shards(optimizer, weights, device)

    @contextlib.contextmanager
    def writing(
        self, settings: Mapping[str, Any], leave: Container[str] = (), *, keep_own: bool = False
    ) -> Iterator[None]:
        """Fill `shards` in the block, and the model's weights before it: a master may be stored as
        its difference from them. The arguments are those of `load_optimizer_settings`."""
        self._put_first_state()
        try:
            yield
            load_optimizer_settings(
                self._optimizer, self._weights, settings, leave, keep_own=keep_own
            )
        finally:
            state_written(self._optimizer)


def state_written(optimizer: object) -> None:
    for inner, _ in slots_by_optimizer(optimizer):
        kind_of(inner).written()
