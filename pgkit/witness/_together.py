"""The witness's own collectives. All members call each of them."""

from collections.abc import Mapping

import torch
import torch.distributed as dist
from torch import Tensor

from pgkit._core.collective import first_failure, gather, maxima
from pgkit._errors import ConfigError
from pgkit.collections import ProcessGroupCollection


def on_any_rank(flags: Tensor, groups: ProcessGroupCollection) -> Tensor:
    """Whether each of these booleans is set on some member."""
    merged = flags.to(groups.device, torch.uint8)
    dist.all_reduce(merged, dist.ReduceOp.MAX, groups._all_ranks())
    return merged.view(torch.bool)


def by_place(own: Mapping[int, Tensor], places: int, groups: ProcessGroupCollection) -> Tensor:
    """The flags of every head and tail in the model, stacked, from those that this rank holds."""
    like = next(iter(own.values()))
    flags = like.new_zeros(places, *like.shape)
    for place, flags_here in own.items():
        flags[place] = flags_here
    return on_any_rank(flags, groups) if flags.numel() else flags


def agree(
    what: str, value: int, failure: ConfigError | None, groups: ProcessGroupCollection
) -> None:
    """Raise on every member if any has a `failure`, or if their values differ."""
    own = [failure is not None, value, -value]
    failed, most, minus_least = maxima(own, groups._all_ranks(), groups.device)
    if failed:
        ranks, first = first_failure(gather(failure and str(failure), groups._all_ranks()))
        raise failure or ConfigError(f"On ranks {ranks}: {first}")
    if most != -minus_least:
        raise ConfigError(
            f"{what} is {-minus_least} on some ranks and {most} on others. "
            "Make the same calls on every rank."
        )
