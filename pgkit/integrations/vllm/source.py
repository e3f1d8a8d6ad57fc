"""A model's weights for the weight-transfer engines of vLLM 0.32 and later."""

from collections.abc import Iterator

import torch
from torch import Tensor
from vllm.distributed.weight_transfer.base import ParamMeta, WeightSource, layerwise_groups

from pgkit import hf
from pgkit.arguments import as_flag
from pgkit.collections.collection import members_of
from pgkit.collections.collective import Collective, gather
from pgkit.collections.resolve import resolve_collection
from pgkit.errors import ConfigError
from pgkit.families.built import require_same_weights
from pgkit.families.weights import Weight
from pgkit.hf.gathering import Checksums, Reading, Senders, whole_replica
from pgkit.hf.pretrained import Pretrained, names_in_source
from pgkit.models.lora import changes_of
from pgkit.models.record import require_on_device
from pgkit.protocols import Model
from pgkit.tensors.view import ModelView
from pgkit.upstream.megatron.vocabulary import require_vocabulary


class ModelSource(WeightSource):  # type: ignore[misc]
    """vLLM's `WeightSource` for a Megatron model. All members make it, and iterate it together.

    Each pass gives the latest weights. A LoRA model's adapter is merged in, unless the source was
    made inside `adapter_disabled`. The text part of a multimodal model has that model's names.

    Args:
        model: From `from_pretrained`, or built on a config from `convert_config`.
        dtype: What to cast to. The default is the model's own.
        sharded: Whether a rank gives only the weights of its own pipeline stage and experts, so
            that they are gathered over TP alone. That needs an engine which reads `held_names`,
            such as `sharded_rdt`. The `nccl` and `ipc` engines take every weight from each rank.
    """

    def __init__(
        self, model: Model, *, dtype: torch.dtype | str | None = None, sharded: bool = False
    ) -> None:
        self._model, self._groups = model, (groups := resolve_collection(None, model))
        with Collective.of(groups).checking("make a ModelSource"):
            self._sharded, self._source = as_flag("sharded", sharded), Pretrained.of(model, dtype)
            require_same_weights(model, self._source.config)
            shape = self._source.architecture
            require_vocabulary(model, shape.vocab, tied=shape.tied and not shape.labels)
            self._view = ModelView.of(model, groups)
            shards = self._source.shards(self._view)
        self._changes = changes_of(model)
        named = names_in_source(model)
        self._weights = {named(weight.name): weight for weight in self._source.weights}
        listed = {named(each.name): each for each in hf.weight_metadata(model, dtype=dtype)}
        ordered = (name for group in layerwise_groups(list(listed)) for name in group)
        self._metadata = [ParamMeta(n, listed[n].dtype, listed[n].shape) for n in ordered]
        self._senders = Senders(self._source.weights, shards, groups, self._role)
        self._held = dict.fromkeys(map(named, self._senders.parts))

    def metadata(self) -> list[ParamMeta]:
        """Every weight of the whole model, layer by layer. It moves none."""
        return list(self._metadata)

    def held_names(self) -> list[str] | None:
        """The weights that this rank gives, or `None` for all."""
        return list(self._held) if self._sharded else None

    def __iter__(self) -> Iterator[tuple[str, Tensor | None]]:
        """The weights as they are at this call. It raises if one changes before its turn."""
        with Collective.of(self._groups).checking("gather weights"):
            require_on_device(self._model)
        reading = Reading(self._view, self._source, self._source.shards(self._view), self._changes)
        at_call = [
            (names, reading.checksums(self._weights[name] for name in names))
            for names in self.groups()
        ]
        return self._gathered(reading, at_call)

    def _gathered(
        self, reading: Reading, at_call: list[tuple[list[str], Checksums]]
    ) -> Iterator[tuple[str, Tensor | None]]:
        for names, checksums in at_call:
            self._require_unchanged(checksums)
            held = (self._weights[name] for name in names if name in self._held)
            whole = reading.gather(held, self._senders)
            yield from ((name, whole.pop(self._weights[name].name, None)) for name in names)

    def _require_unchanged(self, checksums: Checksums) -> None:
        """A sharded source's stages give different layers, so each stage votes by itself."""
        failure = None
        try:
            require_on_device(self._model)
            checksums.require_same()
        except ConfigError as error:
            failure = str(error)
        group = self._groups.tp_dp_cp if self._sharded else members_of(self._groups).group()
        for said in filter(None, gather(failure, group).values()):
            raise ConfigError(said)

    def _role(self, weight: Weight) -> str:
        """The group that puts it together."""
        if not self._sharded:
            return whole_replica(weight)
        if not weight.of_experts:
            return "tp"
        stacked = weight.runs[0].address.expert != weight.runs[-1].address.expert
        return "tp_ep" if stacked else "expt_tp"
