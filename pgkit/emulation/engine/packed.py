"""Where the tokens of packed rows lie, worked out on their device so that the host never waits."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from pgkit.kernels.zigzag import positions_on_rank


def places(cu_seqlens: Tensor, tokens: int, cp_size: int, cp_rank: int) -> tuple[Tensor, Tensor]:
    """For each of a rank's tokens, its sequence and its position in that.

    Tokens after the last sequence count as one more sequence.
    """
    if cp_size > 1 and cu_seqlens.is_cpu and (cu_seqlens % (2 * cp_size)).any():
        raise ValueError(
            f"At context-parallel size {cp_size}, each packed sequence must be padded to a "
            f"multiple of {2 * cp_size} tokens, and they end at {cu_seqlens[1:].tolist()}."
        )
    bounds = pad(cu_seqlens, (0, 1), value=tokens * cp_size).cummax(0).values
    return positions_on_rank(bounds, tokens, cp_size, cp_rank)


def thd_get_partitioned_indices(
    cu_seqlens: Tensor, total_tokens: int, world_size: int, rank: int
) -> Tensor:
    """The indices, in the whole packed row, of one context-parallel rank's tokens."""
    if cu_seqlens.dtype != torch.int32:
        raise TypeError(f"cu_seqlens must be torch.int32, and is {cu_seqlens.dtype}.")
    if total_tokens % (2 * world_size):
        raise ValueError(f"{total_tokens} tokens are not a multiple of 2 * {world_size}.")
    sequence, position = places(cu_seqlens, int(total_tokens) // world_size, world_size, rank)
    return (cu_seqlens[sequence] + position).int()


def get_full_cu_seqlens(batch_size: int, max_seqlen: int, device: torch.device) -> Tensor:
    return torch.arange(batch_size + 1, dtype=torch.int32, device=device) * max_seqlen
