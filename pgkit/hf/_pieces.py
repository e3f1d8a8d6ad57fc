"""A rank's tensors, cut into parts of Hugging Face weights."""

from collections.abc import Iterable, Sequence

import attrs
import torch

from pgkit._core.families.weights import Address, Weight, address_of
from pgkit._core.shards.box import Box
from pgkit._core.shards.shard import Shard
from pgkit._errors import ConfigError


@attrs.frozen(eq=False)
class WeightView:
    """The part `box` of `weight`. `tensor` is a view of the model's own memory."""

    weight: Weight
    box: Box
    tensor: torch.Tensor


def cut(shards: Iterable[Shard], weights: Sequence[Weight]) -> tuple[list[WeightView], list[Shard]]:
    """The pieces, without vocabulary padding, and the shards that are part of no weight."""
    at: dict[Address, list[Weight]] = {}
    for weight in weights:
        at.setdefault(weight.address, []).append(weight)
    pieces: list[WeightView] = []
    others = []
    for shard in shards:
        if fused := at.get(address_of(shard.key, shard.box.offset[: shard.stacked_axes])):
            pieces += _pieces(shard, fused)
        else:
            others.append(shard)
    return pieces, others


def _pieces(shard: Shard, fused: list[Weight]) -> Iterable[WeightView]:
    found, held, tensor = shard.unstacked()
    rows, *columns = found
    expected = (sum(weight.shape[0] for weight in fused), *fused[0].shape[1:])
    if (min(rows, expected[0]) if shard.padded else rows, *columns) != expected:
        raise ConfigError(
            f"{shard.key} is {list(found)}, and the Hugging Face config makes it {list(expected)}. "
            "Pass the config that the model was built from."
        )
    for weight in fused:
        for run in weight.runs:
            block = Box((run.fused_start, *(0 for _ in columns)), (run.length, *columns))
            if part := held.intersect(block):
                start = run.start + part.offset[0] - run.fused_start
                box = Box((start, *part.offset[1:]), part.shape)
                yield WeightView(weight, box, tensor[part.slices_in(held)])
