"""Rotary position embeddings, and the split of attention's projection that comes before them."""

from collections.abc import Sequence

import torch
from torch import Tensor

from pgkit.emulation.engine.base import widened
from pgkit.emulation.engine.packed import places
from pgkit.kernels.zigzag import context_positions


class SplitAlongDim:
    """The library's autograd function differs from `split` only in saving a copy."""

    @staticmethod
    def apply(
        tensor: Tensor, dim: int, sizes: int | list[int], squeeze: bool = False
    ) -> tuple[Tensor, ...]:
        parts = torch.split(tensor, sizes, dim)
        return tuple(part.squeeze(dim) if squeeze else part for part in parts)


def apply_rotary_pos_emb(
    t: Tensor,
    freqs: Tensor,
    tensor_format: str = "sbhd",
    start_positions: Tensor | None = None,
    interleaved: bool = False,
    fused: bool = False,
    cu_seqlens: Tensor | None = None,
    cp_size: int = 1,
    cp_rank: int = 0,
) -> Tensor:
    """`freqs` has the angles of every position, also those of other context-parallel ranks."""
    if freqs.dim() != 4 or freqs.shape[1:3] != (1, 1):
        raise ValueError(f"freqs must be [positions, 1, 1, size], and is {list(freqs.shape)}.")
    if tensor_format not in ("sbhd", "bshd", "thd") or t.dim() != len(tensor_format):
        raise ValueError(f"tensor_format={tensor_format!r} does not fit a shape {list(t.shape)}.")
    if tensor_format == "thd":
        if cu_seqlens is None:
            raise ValueError("tensor_format='thd' needs cu_seqlens.")
        sequence, positions = places(cu_seqlens, len(t), cp_size, cp_rank)
        if start_positions is not None:
            positions = positions + start_positions[sequence.clamp(max=len(start_positions) - 1)]
        positions = positions.masked_fill(sequence == len(cu_seqlens) - 1, 0)
    else:
        length = t.size(tensor_format.index("s")) * cp_size
        if length > len(freqs):
            raise ValueError(f"freqs has {len(freqs)} positions, for {length} tokens.")
        positions = context_positions(length, cp_size, t.device)[cp_rank, :, None]
        if start_positions is not None:
            positions = positions + start_positions
        if tensor_format == "bshd":
            positions = positions.T
    angles = widened(freqs.detach() if fused else freqs)[:, 0][positions]
    turning, still = widened(t[..., : angles.size(-1)]), t[..., angles.size(-1) :]
    if interleaved:
        across = torch.stack([-turning[..., 1::2], turning[..., ::2]], dim=-1).flatten(-2)
    else:
        first, second = turning.chunk(2, dim=-1)
        across = torch.cat([-second, first], dim=-1)
    turned = turning * angles.cos() + across * angles.sin()
    return torch.cat([turned.to(t.dtype), still], dim=-1).contiguous()


def apply_fused_qkv_rotary_pos_emb(
    qkv: Tensor,
    q_freqs: Tensor,
    k_freqs: Tensor,
    qkv_split_arg_list: Sequence[int],
    tensor_format: str = "sbhd",
    start_positions: Tensor | None = None,
    interleaved: bool = False,
    cu_seqlens: Tensor | None = None,
    cp_size: int = 1,
    cp_rank: int = 0,
) -> tuple[Tensor, Tensor, Tensor]:
    """The last axis of `qkv` has one group's queries, its key and its value."""
    query, key, value = torch.split(qkv, list(qkv_split_arg_list), dim=-1)
    query = query.reshape(*qkv.shape[:2], -1, key.size(-1))
    how = tensor_format, start_positions, interleaved, True, None, cp_size, cp_rank
    query, key = (
        apply_rotary_pos_emb(query, q_freqs, *how),
        apply_rotary_pos_emb(key, k_freqs, *how),
    )
    return query, key, value.contiguous()
