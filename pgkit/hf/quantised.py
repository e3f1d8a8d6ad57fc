"""Dequantise a slice of a stored tensor. Each function reads only the blocks that it needs."""

from collections.abc import Callable

import torch
from torch import Tensor

Index = tuple[slice, ...]
Read = Callable[[Index], Tensor]

MXFP4_BLOCK = 32
_E2M1 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
_EXPONENT_BIAS = 127


def _as_factors(scales: Tensor) -> Tensor:
    """A byte is the exponent of a power of two."""
    if scales.dtype == torch.uint8:
        return torch.ldexp(torch.ones(scales.shape), scales.int() - _EXPONENT_BIAS)
    return scales.float()


def from_scaled_fp8(values: Read, scales: Read, block: tuple[int, int], index: Index) -> Tensor:
    """Each block of the last two axes has one scale. Blocks at the edges may be smaller."""
    rows, columns = (
        torch.arange(part.start, part.stop) // size
        for part, size in zip(index[-2:], block, strict=True)
    )
    needed = (slice(int(blocks[0]), int(blocks[-1]) + 1) for blocks in (rows, columns))
    own = _as_factors(scales((*index[:-2], *needed)))
    return values(index).float() * own[..., rows - rows[0], :][..., columns - columns[0]]


def from_mxfp4(blocks: Read, scales: Read, index: Index) -> Tensor:
    """`index` is of [experts, inputs, outputs]. The files have outputs first, two to a byte."""
    experts, inputs, outputs = index
    first, skipped = divmod(inputs.start, MXFP4_BLOCK)
    needed = (experts, outputs, slice(first, -(-inputs.stop // MXFP4_BLOCK)))
    packed, table = blocks((*needed, slice(None))), torch.tensor(_E2M1)
    codes = torch.stack([packed & 15, packed >> 4], dim=-1).flatten(-2).long()
    values = (torch.cat([table, -table])[codes] * _as_factors(scales(needed))[..., None]).flatten(
        -2
    )
    return values[..., skipped : skipped + inputs.stop - inputs.start].mT
