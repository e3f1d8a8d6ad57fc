"""A Megatron model seen as a Hugging Face one: its weights, and which parts a rank holds."""

import fnmatch
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Self

import attrs
import torch

from pgkit.arguments import Json, as_flag
from pgkit.errors import ConfigError, listed
from pgkit.families.architecture import Architecture
from pgkit.families.fields import config_dict, read_architecture
from pgkit.families.peft_multimodal import in_multimodal
from pgkit.families.peft_targets import adapter_weights
from pgkit.families.registry import FAMILIES
from pgkit.families.weights import Address, RowRun, Weight, address_of, weights_of
from pgkit.models.lora import Lora, adapter_parameters, lora_of
from pgkit.models.record import record_of
from pgkit.protocols import Model
from pgkit.tensors.box import Box
from pgkit.tensors.shard import Shard
from pgkit.tensors.view import ModelView
from pgkit.training.config_reading import as_dtype
from pgkit.upstream.megatron.converted import Origin
from pgkit.upstream.megatron.wrappers import chunks_of, unwrap


@attrs.frozen(eq=False)
class Pretrained:
    """What an export gives. Making one does not communicate.

    Attributes:
        lora: PEFT's config, if `weights` are the adapter's and not the model's.
        ignored: Patterns of Megatron's keys that are left out.
        is_whole: Whether `weights` are those of the multimodal model that `config` is a part of.
    """

    config: Json
    architecture: Architecture
    weights: list[Weight]
    dtype: torch.dtype
    narrowed: frozenset[str]
    lora: Json | None
    ignored: list[str]
    is_whole: bool = False

    @classmethod
    def of(
        cls,
        model: Model,
        dtype: object = None,
        hf_config: object = None,
        ignore: object = (),
        merge_lora: object = True,
    ) -> Self:
        chunk = unwrap(chunks_of(model)[0])
        origin = record_of(chunk).origin
        if hf_config is None and origin is None:
            raise ConfigError(
                "The model's config did not come from convert_config, so its Hugging Face config "
                "is not known. Pass it as hf_config=."
            )
        config = config_dict(origin.config if origin and hf_config is None else hf_config)
        lora = None if as_flag("merge_lora", merge_lora) else lora_of(model)
        origin = attrs.evolve(origin, config=config) if origin else Origin(config)
        own_dtype, predictions = (
            chunk.config.params_dtype,
            getattr(chunk.config, "mtp_num_layers", 0),
        )
        return cls.described(origin, own_dtype, predictions or 0, lora, dtype, ignore)

    @classmethod
    def described(
        cls,
        origin: Origin,
        own_dtype: torch.dtype,
        predictions: int,
        lora: Lora | None,
        dtype: object,
        ignore: object,
    ) -> Self:
        """Given `lora`, it is the adapter that is exported."""
        config, shape, ignored = origin.config, read_architecture(origin.config), _patterns(ignore)
        if not origin.has_head:
            shape = attrs.evolve(shape, labels=0)
        if FAMILIES[shape.family].prediction_names and not _matches("mtp.layers.0.", ignored):
            shape = attrs.evolve(shape, predictions=predictions)
        cast = own_dtype if dtype in (None, "auto") else as_dtype("dtype", dtype)
        if not cast.is_floating_point or cast.itemsize < 2:
            raise ConfigError(f"{dtype=} cannot hold weights. Give 'bf16', 'fp16' or 'fp32'.")
        weights = adapter_weights(shape, lora.config) if lora else weights_of(shape)
        narrowed = origin.narrowed
        if lora and dtype not in (None, "auto"):
            narrowed = frozenset(weight.name for weight in weights)
        return cls(config, shape, weights, cast, narrowed, lora.config if lora else None, ignored)

    def dtype_of(self, weight: Weight) -> torch.dtype:
        return torch.float32 if weight.float32 and weight.name not in self.narrowed else self.dtype

    def nbytes(self, weight: Weight) -> int:
        return weight.numel * self.dtype_of(weight).itemsize

    def ignores(self, key: str) -> bool:
        return _matches(key, self.ignored)

    def shards(self, view: ModelView) -> list[Shard]:
        """This rank's, under Hugging Face's names. It refuses a parameter that would be lost."""
        renamed, others = cut(view.weights(), self.weights)
        adapters = adapter_parameters(view.chunks)
        unknown = {
            shard.key
            for shard in others
            if not (self.ignores(shard.key) or shard.owner in adapters)
            and (shard.owner.requires_grad or not self.lora)
            and not (shard.key.endswith(".bias") and not shard.tensor.any())  # as good as none
        }
        if unknown:
            raise ConfigError(
                f"The {'adapter' if self.lora else 'Hugging Face model'} has no place for "
                f"{listed(sorted(unknown), 4)}. To export without it, pass a pattern, as in "
                f"ignore=[{min(unknown)!r}]."
            )
        return renamed


def _matches(key: str, patterns: list[str]) -> bool:
    return any(fnmatch.fnmatchcase(key, pattern) for pattern in patterns)


def _patterns(ignore: Any) -> list[str]:
    several = isinstance(ignore, Iterable) and not isinstance(ignore, str)
    patterns: list[Any] = list(ignore) if several else [ignore]
    if not all(isinstance(pattern, str) for pattern in patterns):
        raise ConfigError(f"ignore={ignore!r} is not valid. Give patterns, such as 'value_head.*'.")
    return patterns


def address_of_shard(shard: Shard) -> Address:
    return address_of(shard.key, shard.box.offset[: shard.stacked_axes])


def cut(shards: Iterable[Shard], weights: Sequence[Weight]) -> tuple[list[Shard], list[Shard]]:
    """The parts of `weights` that `shards` hold, and the shards that are part of no weight.

    A part is a box of its weight's `grid`, under the weight's name, without vocabulary padding.
    """
    at: dict[Address, list[tuple[Weight, RowRun]]] = defaultdict(list)
    for weight in weights:
        for run in weight.runs:
            at[run.address].append((weight, run))
    parts: list[Shard] = []
    others = []
    for shard in shards:
        if runs := at.get(address_of_shard(shard)):
            parts += _parts(shard, runs)
        else:
            others.append(shard)
    return parts, others


def _parts(shard: Shard, runs: list[tuple[Weight, RowRun]]) -> Iterator[Shard]:
    found, held, tensor = shard.unstacked()
    (rows, *columns), expected = found, runs[0][1].whole
    if (min(rows, expected[0]) if shard.padded else rows, *columns) != expected:
        raise ConfigError(
            f"{shard.key} is {list(found)}, and the Hugging Face config makes it {list(expected)}. "
            "Pass the config that the model was built from."
        )
    for weight, run in runs:
        if part := held.intersect(Box(*run.block)):
            box, view = in_grid(run, part, tensor[part.slices_in(held)])
            yield Shard(
                weight.name, weight.grid, box, 0, view, shard.owner, shard.replica_id, padded=False
            )


def in_grid(run: RowRun, part: Box, values: torch.Tensor) -> tuple[Box, torch.Tensor]:
    """Where `part` of a run lies in its weight's grid, and a view of its `values` in that shape."""
    offset, shape = list(run.offset), [1] * len(run.offset)
    starts = [at - first for at, first in zip(part.offset, run.block[0], strict=True)]
    for axis, start, length in zip(run.axes, starts, part.shape, strict=True):
        offset[axis], shape[axis] = offset[axis] + start, length
    spare = [axis for axis in range(len(shape)) if axis not in run.axes]
    view = values[(..., *(None for _ in spare))]
    view = view.movedim(tuple(range(len(shape))), (*run.axes, *spare))
    return Box(tuple(offset), tuple(shape)), view


def names_in_source(model: Model) -> Callable[[str], str]:
    """Renames weights for the model that this one came from, where a text part lies deeper."""
    origin = record_of(chunks_of(model)[0]).origin
    return in_multimodal if origin and origin.multimodal else str
