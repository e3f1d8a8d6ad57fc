"""The one view of a model's state, through which every feature reads and writes it.

A model's memory is not always its state. After a step, a parameter may still wait for the other
replicas' parts; a LoRA adapter lies apart from its weight; and optimizers and modules keep copies
of weights. The view looks after all three.
"""

import contextlib
import copy
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Self

import attrs
from torch import Tensor

from pgkit.collections.collection import ProcessGroupCollection
from pgkit.errors import ConfigError
from pgkit.models.lora import Change, Merge, changes_of
from pgkit.models.record import is_offloaded, record_of, state_tensors, sync_params
from pgkit.protocols import Chunk, Model
from pgkit.tensors.box import Box
from pgkit.tensors.masters import refresh_masters, refresh_written_masters
from pgkit.tensors.model import model_shards
from pgkit.tensors.optimizer import own_master_slots
from pgkit.tensors.optimizer_settings import optimizer_settings
from pgkit.tensors.optimizer_state import OptimizerState, OptimizerTarget, state_written
from pgkit.tensors.set_weights import SetWeights
from pgkit.tensors.shard import Shard
from pgkit.upstream.megatron.optimizers import (
    Slot,
    lacks_own_masters,
    master_slots,
    slots_by_optimizer,
)
from pgkit.upstream.megatron.wrappers import chunks_of, refresh_caches


@attrs.frozen(eq=False)
class ModelView:
    """This rank's chunks of a model, which may be none. It holds no tensor.

    Only `read`, and entering a `write`, communicate: all data-parallel ranks do those together.
    """

    chunks: list[Chunk]
    groups: ProcessGroupCollection

    @classmethod
    def of(cls, model: Model, groups: ProcessGroupCollection) -> Self:
        return cls(chunks_of(model), groups)

    def shards(self) -> list[Shard]:
        """The parameters and persistent buffers, under Megatron's names."""
        return model_shards(self.chunks, self.groups)

    def weights(self) -> list[Shard]:
        """Those of `shards` that are not an extension's state."""
        apart = state_tensors(self.chunks)
        return [shard for shard in self.shards() if shard.owner not in apart]

    def read(self, changes: Iterable[Change] | None = None) -> dict[Tensor, Merge]:
        """Bring every parameter up to the latest optimizer step.

        Args:
            changes: The adapters to merge. The default is those that are enabled at this moment.

        Returns:
            For each parameter whose value is not what its memory holds, how to copy that value.
        """
        if not self.chunks:
            return {}
        with self.groups.activate():
            sync_params(self.chunks)
        changes = changes_of(self.chunks) if changes is None else changes
        return {change.parameter: Merge(change.parameter.detach(), change) for change in changes}

    def read_optimizer(
        self, optimizer: object, shards: Sequence[Shard], *, at_once: int | None = None
    ) -> OptimizerState:
        """The state that the next step would start from, with any weights that the user has set.

        `at_once` is as in `SetWeights`.
        """
        SetWeights(optimizer, move_parameters=False, at_once=at_once).adopt()
        tensors = self.optimizer_target(optimizer, shards).shards
        return OptimizerState(tensors, copy.deepcopy(optimizer_settings(optimizer, shards)))

    def optimizer_target(self, optimizer: object, shards: Sequence[Shard]) -> OptimizerTarget:
        """Prepare to write the state that belongs to `shards`."""
        away = any(map(is_offloaded, self.chunks))
        return OptimizerTarget(optimizer, shards, self.groups.device if away else None)

    def write(self, optimizer: object = None, *, sets_masters: bool = False) -> "Write":
        """Prepare to write weights. It refuses if an optimizer's next step would undo that.

        Args:
            optimizer: The one whose master weights follow. The default is any that the model has.
            sets_masters: Whether the caller writes those of the trained parameters too.
        """
        if optimizer is None:
            return self._write_for_any_optimizer()
        masters = []
        for inner, slots in slots_by_optimizer(optimizer):
            own = own_master_slots(inner, slots)
            frozen = [slot for slot in own if not slot.parameter.requires_grad]
            masters += frozen if sets_masters else [*own, *slots]
        return Write(self, masters, [optimizer])

    def _write_for_any_optimizer(self) -> "Write":
        masters = [slot for chunk in self.chunks for slot in _reachable_masters(chunk)]
        made = (each() for chunk in self.chunks for each in record_of(chunk).optimizers)
        optimizers = [each for each in dict.fromkeys(made) if each is not None]
        parameters = {parameter for chunk in self.chunks for parameter in chunk.parameters()}
        for inner, slots in (pair for each in optimizers for pair in slots_by_optimizer(each)):
            masters += [s for s in own_master_slots(inner, slots) if s.parameter in parameters]
        return Write(self, masters, optimizers)

    @contextlib.contextmanager
    def filling(self) -> Iterator[None]:
        """Write a new model's first weights. It has no step to wait for, and no master follows."""
        yield
        _weights_changed(self)


@attrs.define(eq=False)
class Write:
    """A context in which to write a model's weights. At its end, their copies follow them.

    Attributes:
        written: If only part of the model is written: for every shard, the box that is, or `None`.
    """

    _view: ModelView
    _masters: list[Slot]
    _optimizers: Sequence[object] = ()
    written: Mapping[Shard, Box | None] | None = None

    def __enter__(self) -> Self:
        self._view.read(changes=())  # a gather on its way would put old weights over the new ones
        return self

    def __exit__(self, failure: object, *details: object) -> None:
        if failure is not None:
            return
        if self.written is None:
            refresh_masters(self._masters)
        else:
            refresh_written_masters(self._masters, self.written)
        for optimizer in self._optimizers:
            state_written(optimizer)
        _weights_changed(self._view)


def _weights_changed(view: ModelView) -> None:
    with view.groups.activate():
        for chunk in view.chunks:
            refresh_caches(chunk)
            if pending := record_of(chunk).pending:  # they are gradients at the old weights
                pending.forget()
        for chunk in view.chunks:
            for extension in record_of(chunk).extensions:
                extension.weights_changed()


def _reachable_masters(chunk: Chunk) -> list[Slot]:
    if not record_of(chunk).optimizers and lacks_own_masters(chunk):
        raise ConfigError(
            "The model's optimizer has use_precision_aware_optimizer=True, so it keeps weights of "
            "its own, and its next step would undo the change. Make it with get_optimizer, or use "
            "a model with no optimizer."
        )
    return master_slots(chunk)
