"""What a step does in place of Megatron's loops over experts, sequences and parameters.

tests/training/test_speed_paths.py compares each of these with Megatron's own.
"""

import inspect
from typing import Any

import torch
from megatron.core import utils
from megatron.core.models.common.embeddings import rope_utils
from megatron.core.optimizer import clip_grads
from megatron.core.transformer.moe import token_dispatcher
from torch import Tensor

from pgkit.models.layers.attention import packed_positions
from pgkit.protocols import Chunk
from pgkit.training.fast_paths.experts import grouped_experts
from pgkit.training.fast_paths.main_copies import copies_by_bucket
from pgkit.training.fast_paths.swiglu import lean_swiglu
from pgkit.upstream.bindings import Bindings, Change
from pgkit.upstream.megatron.wrappers import is_ddp

_sort_chunks = token_dispatcher.sort_chunks_by_idxs
# Newer Megatron is told the longest sequence, and needs neither a loop nor a wait for the host.
_ROTARY_LOOPS = (
    "max_seqlen" not in inspect.signature(rope_utils._apply_rotary_pos_emb_thd).parameters
)


def _sorted_chunks(
    input: Tensor, split_sizes: Tensor, sorted_idxs: Tensor, probs: Any = None, fused: bool = False
) -> object:
    if fused:
        return _sort_chunks(input, split_sizes, sorted_idxs, probs, fused)
    sizes, order = torch.as_tensor(split_sizes).long().cpu(), sorted_idxs.cpu()
    if bool((order.diff() > 0).all()):
        return input, probs
    moves = (sizes.cumsum(0)[order] - sizes[order].cumsum(0)).repeat_interleave(sizes[order])
    rows = (moves + torch.arange(len(moves))).to(input.device)
    return input.index_select(0, rows), None if probs is None else probs.index_select(0, rows)


def _packed_rotary(
    t: Tensor, cu_seqlens: Tensor, freqs: Tensor, cp_group: Any, **how: Any
) -> object:
    """In a step, `freqs` has the positions of the longest sequence."""
    _, positions = packed_positions(cu_seqlens, len(t), cp_group)
    return rope_utils._apply_rotary_pos_emb_bshd(t[:, None], freqs[positions], **how).squeeze(1)


def fewer_calls(chunk: Chunk) -> Bindings:
    # An overlapped reduction counts on each parameter's hook getting a gradient.
    in_place = is_ddp(chunk) and not chunk.ddp_config.overlap_grad_reduce
    changes: list[Change] = [
        grouped_experts(in_place=in_place),
        lean_swiglu(),
        (token_dispatcher, {"sort_chunks_by_idxs": _sorted_chunks}),
        (rope_utils, {"_apply_rotary_pos_emb_thd": _packed_rotary} if _ROTARY_LOOPS else {}),
    ]
    return Bindings(*changes)


def _norm(_size: int, _flag: Tensor, lists: list[list[Tensor]], *unused: object) -> object:
    return torch.linalg.vector_norm(torch.stack(torch._foreach_norm(lists[0]))).float()[None], None


def _scale(_size: int, _flag: Tensor, lists: list[list[Tensor]], factor: float) -> None:
    if lists[0]:  # clipping scales the gradients in place
        torch._foreach_mul_(lists[0], factor)


def fewer_optimizer_calls() -> Bindings:
    """Megatron's own fallbacks wait for the host once for each gradient, and copy it to clip it."""
    own = {
        "l2_norm_impl": (utils.local_multi_tensor_l2_norm, _norm),
        "multi_tensor_scale_impl": (utils.local_multi_tensor_scale, _scale),
    }
    names = {name: new for name, (old, new) in own.items() if getattr(clip_grads, name) is old}
    return Bindings((clip_grads, names), copies_by_bucket())
