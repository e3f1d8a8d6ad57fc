"""A model's weights for vLLM's weight-transfer engines."""

import functools
import itertools
import re
from collections import defaultdict
from collections.abc import Iterator

import torch
import torch.distributed as dist
import vllm
from torch import Tensor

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

# A checkout that has not been built has the version "dev".
if getattr(vllm, "__version__", "dev") != "dev" and not (
    (0, 33) <= tuple(vllm.__version_tuple__[:2]) <= (0, 36)
):
    raise ImportError(
        f"ModelSource needs vLLM 0.33 to 0.36, and this is {vllm.__version__}. Install one of "
        "those, or pass hf.iter_weights(model) to a worker's reload_weights."
    )

from vllm.distributed.weight_transfer.base import ParamMeta, WeightSource

_LAYER = re.compile(r"^.*?\.\d+\.")


class ModelSource(WeightSource):  # type: ignore[misc]
    """vLLM's `WeightSource` for a Megatron model. All members make it, and iterate it together.

    Each pass gives the latest weights. A LoRA model's adapter is merged in, unless the source was
    made inside `adapter_disabled`. The text part of a multimodal model has that model's names.

    Args:
        model: From `from_pretrained`, or built on a config from `convert_config`.
        dtype: What to cast to. The default is the model's own.
        sharded: Whether a rank gives only the weights of its own pipeline stage and experts, so
            that they are gathered over TP alone. Each weight's `owners` are then ranks of the
            default group, which must be the trainer's ranks. The `sharded_rdt` engine takes such a
            source, and `nccl` does without EP. `ipc` and `inproc` refuse it.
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
        self._listed = {named(each.name): each for each in hf.weight_metadata(model, dtype=dtype)}
        self._senders = Senders(self._source.weights, shards, groups, self._role)
        self._owners = self._find_owners(list(map(named, self._senders.parts)))

    @functools.cached_property
    def metadata(self) -> list[ParamMeta]:
        """Every weight of the whole model, in the model's order. It is the same on all ranks."""
        return [
            ParamMeta(name, each.dtype, each.shape, owners=self._owners.get(name))
            for name, each in self._listed.items()
        ]

    def iter_full(self) -> Iterator[tuple[str, Tensor]]:
        """This rank's weights as they are at this call. It raises if one changes too soon."""
        with Collective.of(self._groups).checking("gather weights"):
            require_on_device(self._model)
        reading = Reading(self._view, self._source, self._source.shards(self._view), self._changes)
        owned = self.owned_names(dist.get_rank())
        layers = (list(names) for _, names in itertools.groupby(owned, _layer_of))
        at_call = [
            (names, reading.checksums(map(self._weights.__getitem__, names))) for names in layers
        ]
        return self._gathered(reading, at_call)

    def _gathered(
        self, reading: Reading, at_call: list[tuple[list[str], Checksums]]
    ) -> Iterator[tuple[str, Tensor]]:
        for names, checksums in at_call:
            self._require_unchanged(checksums)
            whole = reading.gather((self._weights[name] for name in names), self._senders)
            yield from ((name, whole.pop(self._weights[name].name)) for name in names)

    def _find_owners(self, held: list[str]) -> dict[str, tuple[int, ...]]:
        """A weight that two stages hold, as a tied embedding, is the first one's."""
        if not self._sharded:
            return {}
        stages: dict[str, dict[int, list[int]]] = defaultdict(lambda: defaultdict(list))
        told = gather((self._groups.pp.rank(), held), members_of(self._groups).group())
        for rank, (stage, names) in sorted(told.items()):
            for name in names:
                stages[name][stage].append(rank)
        return {name: tuple(ranks[min(ranks)]) for name, ranks in stages.items()}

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


def _layer_of(name: str) -> list[str]:
    return _LAYER.findall(name)
