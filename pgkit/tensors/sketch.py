"""Sketches, by which two weights are compared without holding both.

A sketch is a sum of a weight's elements, each times a fixed pseudo-random number that depends on
its place in the whole tensor. So the parts of any layout add up to the same sketch.
"""

import itertools
import math
from collections.abc import Mapping
from typing import NamedTuple, TypeVar

import torch

from pgkit.tensors.box import Box
from pgkit.tensors.flat import split_box
from pgkit.upstream.torch.copies import to_host

Key = TypeVar("Key")

_AT_ONCE = 1 << 22  # elements
_PRIME, _MULTIPLIER = 2**31 - 1, 48271
_SUMMING_ERROR = 1e-10  # of float64 sums in another order, as a share of the norm
_NARROW = (torch.bfloat16, torch.float16)
_NARROW_EPSILONS = [torch.finfo(dtype).eps for dtype in _NARROW]


class Sketch(NamedTuple):
    """Of a weight, or of a part of one.

    Attributes:
        epsilon: That of its dtype.
        squares: The sum of its elements' squares.
        as_bf16: The projection of its values rounded to bf16, or 0 if it has 16 bits itself.
        as_fp16: The same for fp16.
    """

    epsilon: float
    squares: float
    projection: float
    as_bf16: float
    as_fp16: float

    def joined(self, other: "Sketch") -> "Sketch":
        """That of both parts together."""
        return Sketch(self.epsilon, *map(sum, zip(self[1:], other[1:], strict=True)))

    def agrees_with(self, other: "Sketch") -> bool:
        """Whether the weights are equal, once the one in the wider dtype is rounded."""
        fine, coarse = sorted((self, other))
        if fine.epsilon == coarse.epsilon:
            return self._near(fine.projection, coarse.projection)
        if fine.epsilon < min(_NARROW_EPSILONS) and coarse.epsilon in _NARROW_EPSILONS:
            is_bf16 = coarse.epsilon == torch.finfo(torch.bfloat16).eps
            return self._near(fine.as_bf16 if is_bf16 else fine.as_fp16, coarse.projection)
        # As with bf16 and fp16, each may be rounded from values that neither has.
        norms = math.sqrt(fine.squares), math.sqrt(coarse.squares)
        pairs = (norms, (fine.projection, coarse.projection))
        return all(self._near(*pair, share=coarse.epsilon) for pair in pairs)

    def is_rounding_of(self, other: "Sketch") -> bool:
        """Whether this weight has the values of `other` after a trip through 16 bits."""
        rounded = (each for each in (other.as_bf16, other.as_fp16) if each and math.isfinite(each))
        return any(self._near(self.projection, each) for each in rounded)

    def _near(self, one: float, other: float, share: float = _SUMMING_ERROR) -> bool:
        # Written so that an infinite weight, which tells nothing, is near.
        return not abs(one - other) > share * math.sqrt(self.squares)


def sketches(parts: Mapping[Key, tuple[torch.Tensor, Box]]) -> dict[Key, Sketch]:
    """Each tensor is the part `box` of a weight. The host waits for a GPU once."""
    sums = to_host(itertools.starmap(_sums, parts.values()))
    return {
        key: Sketch(torch.finfo(tensor.dtype).eps, *own.tolist())
        for (key, (tensor, _)), own in zip(parts.items(), sums, strict=True)
    }


def _sums(tensor: torch.Tensor, box: Box) -> torch.Tensor:
    roundings = (tensor.dtype, *(_NARROW if tensor.itemsize > 2 else ()))
    sums = torch.zeros(4, dtype=torch.float64, device=tensor.device)
    for run in split_box(box, _AT_ONCE):
        spans = enumerate(zip(run.offset, run.shape, strict=True))
        factors = [_factors(axis, *span, tensor.device) for axis, span in spans]
        for at, dtype in enumerate(roundings, 1):
            values = tensor[run.slices_in(box)].to(dtype).double()
            if dtype == tensor.dtype:
                sums[0] += values.square().sum()
            for along_axis in reversed(factors):
                values = values @ along_axis
            sums[at] += values
    return sums


def _factors(axis: int, start: int, count: int, device: torch.device) -> torch.Tensor:
    """In (-1, 1). They are part of the format, so they come from no library's generator."""
    mixed = (torch.arange(start, start + count, device=device) + 1) * _MULTIPLIER % _PRIME
    for _ in range(3):
        mixed = (mixed * mixed + axis + 1) % _PRIME
    return mixed.double() * 2 / _PRIME - 1
