"""Merge flags over the members, who all call each of these."""

from collections.abc import Mapping

import torch
import torch.distributed as dist
from torch import Tensor

from pgkit.collections import ProcessGroupCollection
from pgkit.collections.collection import members_of


def on_any_rank(flags: Tensor, groups: ProcessGroupCollection) -> Tensor:
    """Whether each of these booleans is set on some member."""
    merged = flags.to(groups.device, torch.uint8)
    dist.all_reduce(merged, dist.ReduceOp.MAX, members_of(groups).group())
    return merged.view(torch.bool)


def by_place(own: Mapping[int, Tensor], places: int, groups: ProcessGroupCollection) -> Tensor:
    """The flags of every head and tail in the model, stacked, from those that this rank holds."""
    like = next(iter(own.values()))
    flags = like.new_zeros(places, *like.shape)
    for place, flags_here in own.items():
        flags[place] = flags_here
    return on_any_rank(flags, groups) if flags.numel() else flags
