"""Which tokens of a sequence each context-parallel rank holds."""

import itertools
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.distributed import ProcessGroup


def context_positions(length: int, cp_size: int, device: torch.device | None = None) -> Tensor:
    """[cp_size, length / cp_size]: the positions that each context-parallel rank holds.

    Megatron gives a rank one piece from each end, which evens out causal attention's work.
    """
    positions = torch.arange(length, device=device)
    if cp_size == 1:
        return positions[None]
    pieces = positions.view(2 * cp_size, -1)
    return torch.cat([pieces[:cp_size], pieces[cp_size:].flip(0)], dim=1)


def context_places(lengths: Sequence[int], cp_size: int) -> Tensor:
    """As `context_positions`, for a packed row of sequences that are each split by themselves."""
    sequences = zip(itertools.accumulate(lengths, initial=0), lengths, strict=False)
    return torch.cat([start + context_positions(n, cp_size) for start, n in sequences], dim=1)


def own_runs(length: int, cp_size: int, cp_rank: int) -> list[range]:
    """One rank's row of `context_positions`, as runs of consecutive positions."""
    if cp_size == 1:
        return [range(length)]
    piece = length // (2 * cp_size)
    return [range(at * piece, (at + 1) * piece) for at in (cp_rank, 2 * cp_size - 1 - cp_rank)]


def packed_positions(cu_seqlens: Tensor, tokens: int, cp: ProcessGroup) -> tuple[Tensor, Tensor]:
    """For each of this rank's tokens, its sequence and its position in that."""
    return positions_on_rank(cu_seqlens, tokens, cp.size(), cp.rank())


def positions_on_rank(
    cu_seqlens: Tensor, tokens: int, size: int, rank: int
) -> tuple[Tensor, Tensor]:
    bounds, slots = cu_seqlens.long() // size, torch.arange(tokens, device=cu_seqlens.device)
    sequence = torch.searchsorted(bounds, slots, right=True) - 1
    positions = slots - bounds[sequence]
    if size > 1:  # a rank has one piece from each end
        piece = bounds.diff()[sequence] // 2
        positions += piece * torch.where(positions < piece, rank, 2 * size - rank - 2)
    return sequence, positions


def in_order(by_rank: Tensor) -> Tensor:
    """One sequence, from each context-parallel rank's two pieces of it."""
    if len(by_rank) == 1:
        return by_rank.squeeze(0)
    early, late = by_rank.tensor_split(2, dim=1)
    return torch.cat([early, late.flip(0)]).flatten(0, 1)
