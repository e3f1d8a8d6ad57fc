"""Megatron's own Triton kernels for latent attention and experts, in plain torch."""

import torch
from torch import Tensor

from pgkit.kernels.zigzag import positions_on_rank
from pgkit.upstream.bindings import Change, diverted
from pgkit.upstream.patches import Feature, Scope, find, patch, under

_ROTARY = ".fusions.fused_mla_yarn_rope_apply:fused_apply_mla_rope_for"
_MULTIHOT = ".fusions.fused_indices_converter:fused_indices_to_multihot"


def _rotated(
    pairs: Tensor, cos: Tensor, sin: Tensor, cu_seqlens: Tensor | None, cp_rank: int, cp_size: int
) -> Tensor:
    """The two members of a pair come in side by side, and leave in the two halves."""
    if cu_seqlens is None:
        cos, sin = cos[: len(pairs)], sin[: len(pairs)]
    else:
        _, positions = positions_on_rank(cu_seqlens, len(pairs), cp_size, cp_rank)
        cos, sin = cos[positions, 0], sin[positions, 0]
    first, second = pairs[..., 0::2], pairs[..., 1::2]
    turned = torch.cat([first, second], -1) * cos + torch.cat([-second, first], -1) * sin
    return turned.to(pairs.dtype)


def _query(
    t: Tensor,
    cos: Tensor,
    sin: Tensor,
    qk_head_dim: int,
    emb_dim: int,
    cu_seqlens_q: Tensor | None = None,
    cp_rank: int = 0,
    cp_size: int = 1,
    rotary_interleaved: bool = False,
) -> Tensor:
    assert not rotary_interleaved, "Megatron's kernel has no rotary_interleaved."
    still, pairs = t.split([qk_head_dim, emb_dim], -1)
    return torch.cat([still, _rotated(pairs, cos, sin, cu_seqlens_q, cp_rank, cp_size)], -1)


def _key_and_value(
    kv: Tensor,
    k_pos_emb: Tensor,
    cos: Tensor,
    sin: Tensor,
    emb_dim: int,
    k_dim: int,
    v_dim: int,
    cu_seqlens_kv: Tensor | None = None,
    cp_rank: int = 0,
    cp_size: int = 1,
    rotary_interleaved: bool = False,
) -> tuple[Tensor, Tensor]:
    assert not rotary_interleaved, "Megatron's kernel has no rotary_interleaved."
    key, value = kv.split([k_dim, v_dim], -1)
    shared = _rotated(k_pos_emb, cos, sin, cu_seqlens_kv, cp_rank, cp_size)
    return torch.cat([key, shared.expand(*key.shape[:-1], emb_dim)], -1), value.contiguous()


def _multihot(
    indices: Tensor, probs_indices: Tensor, num_of_local_experts: int
) -> tuple[Tensor, Tensor]:
    """An index that names no local expert, such as -1, goes to a spare column."""
    spare = num_of_local_experts
    columns = indices.long().where((indices >= 0) & (indices < spare), spare)
    probs = probs_indices.new_zeros(len(indices), spare + 1).scatter(1, columns, probs_indices)
    chosen = torch.zeros_like(probs, dtype=torch.bool).scatter(1, columns, True)
    return chosen[:, :spare].contiguous(), probs[:, :spare].contiguous()


@patch("emulation", Scope.NO_GPU, *under(_ROTARY, "_q", "_kv"), _MULTIHOT, needed_by=Feature())
def torch_for_triton() -> list[Change]:
    """Takes torch's operations for the Triton kernels of latent attention's fused rotary embedding,
    and of the conversion from experts' indices to a routing map."""
    return [
        diverted(find(f"{_ROTARY}_q"), _query),
        diverted(find(f"{_ROTARY}_kv"), _key_and_value),
        diverted(find(_MULTIHOT), _multihot),
    ]
