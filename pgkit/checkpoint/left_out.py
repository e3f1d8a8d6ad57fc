"""Sketches of the frozen weights that a checkpoint relies on and does not hold.

A sketch is a sum of a weight's elements, each times a fixed pseudo-random number that depends on
its place in the whole tensor. So the parts of any layout add up to the same sketch, and unlike a
checksum it can be compared across dtypes.
"""

import math
from collections.abc import Iterable, Mapping
from typing import NamedTuple

import torch
import torch.distributed as dist

from pgkit.checkpoint.contents import Contents, is_main
from pgkit.layout import Layout
from pgkit.tensors.aliases import canonical_key
from pgkit.tensors.box import Box
from pgkit.tensors.flat import split_box
from pgkit.tensors.optimizer import weight_name

_AT_ONCE = 1 << 22  # elements
_PRIME, _MULTIPLIER = 2**31 - 1, 48271
_SUMMING_ERROR = 1e-10  # of float64 sums in another order, as a share of the norm
_ROUNDING_ERROR = 4  # of a cast, in units of the coarser dtype's epsilon times the norm


class Sketch(NamedTuple):
    projection: float
    squares: float
    epsilon: float


Parts = dict[tuple[str, Box], Sketch]


def sketch_left_out(contents: Contents, layout: Layout) -> Parts:
    """This rank's parts, by weight. One replica does the work."""
    parts = {}
    for shard in filter(is_main, contents.base):
        _, box, tensor = shard.unstacked()
        parts[canonical_key(weight_name(shard)).removesuffix("[]"), box] = _sketch(tensor, box)
    # Nothing says where these lie in the whole model, so each is named by the rank's place.
    at = layout.coords(dist.get_rank())
    place = f"tp {at.tp}/{layout.tp}, pp {at.pp}/{layout.pp}, ep {at.ep}/{layout.ep}"
    place += f", expt_tp {at.expt_tp}/{layout.expt_tp}"
    for chunk, name, parameter in contents.undeclared() if at.expt_dp == 0 else ():
        if not parameter.requires_grad and parameter.is_floating_point() and not parameter.is_meta:
            box = Box.whole(tuple(parameter.shape))
            named = f"{name} ({place}, chunk {chunk}/{len(contents.modules)})"
            parts[named, box] = _sketch(parameter.detach(), box)
    return parts


def whole_sketches(members: Iterable[Parts]) -> dict[str, tuple[float, ...]]:
    distinct = {part: sketch for parts in members for part, sketch in parts.items()}
    whole: dict[str, tuple[float, ...]] = {}
    for (name, _), part in distinct.items():
        projection, squares, _ = whole.get(name, (0.0, 0.0, 0.0))
        whole[name] = (projection + part.projection, squares + part.squares, part.epsilon)
    return whole


def differing(
    saved: Mapping[str, tuple[float, ...]], own: Mapping[str, tuple[float, ...]]
) -> list[str]:
    """The weights that both have, with other values."""
    shared = sorted(saved.keys() & own.keys())
    return [name for name in shared if not _agree(Sketch(*saved[name]), Sketch(*own[name]))]


def _agree(one: Sketch, other: Sketch) -> bool:
    coarser = max(one.epsilon, other.epsilon)
    share = _SUMMING_ERROR if one.epsilon == other.epsilon else _ROUNDING_ERROR * coarser
    tolerance = share * math.sqrt(max(one.squares, other.squares))
    return (
        not abs(one.projection - other.projection) > tolerance
    )  # an infinite weight tells nothing


def _sketch(tensor: torch.Tensor, box: Box) -> Sketch:
    sums = torch.zeros(2, dtype=torch.float64, device=tensor.device)
    for run in split_box(box, _AT_ONCE):
        values = tensor[run.slices_in(box)].double()
        sums[1] += values.square().sum()
        for axis in reversed(range(len(run.shape))):
            values = values @ _factors(axis, run.offset[axis], run.shape[axis], tensor.device)
        sums[0] += values
    projection, squares = sums.tolist()
    return Sketch(projection, squares, torch.finfo(tensor.dtype).eps)


def _factors(axis: int, start: int, count: int, device: torch.device) -> torch.Tensor:
    """In (-1, 1). They are part of the format, so they come from no library's generator."""
    mixed = (torch.arange(start, start + count, device=device) + 1) * _MULTIPLIER % _PRIME
    for _ in range(3):
        mixed = (mixed * mixed + axis + 1) % _PRIME
    return mixed.double() * 2 / _PRIME - 1
