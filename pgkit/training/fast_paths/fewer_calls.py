"""What a step does in place of Megatron's loops over experts, sequences and parameters.

tests/training/test_speed_paths.py compares each of these with Megatron's own.
"""

import functools
import inspect
from typing import Any

import torch
from megatron.core import utils
from megatron.core.models.common.embeddings import rope_utils
from megatron.core.optimizer import clip_grads
from torch import Tensor

from pgkit.kernels.zigzag import packed_positions
from pgkit.protocols import Chunk
from pgkit.training.fast_paths.experts import grouped_experts
from pgkit.training.fast_paths.main_copies import copies_by_bucket
from pgkit.training.fast_paths.swiglu import lean_swiglu
from pgkit.upstream.bindings import Bindings, Change
from pgkit.upstream.megatron.wrappers import is_ddp
from pgkit.upstream.patches import Scope, patch, under, wrapping
from pgkit.upstream.torch.copies import to_device

_ROTARY = ".models.common.embeddings.rope_utils:_apply_rotary_pos_emb"


def _sorted_chunks(
    stock: Any,
    input: Tensor,
    split_sizes: Tensor,
    sorted_idxs: Tensor,
    probs: Any = None,
    fused: bool = False,
) -> object:
    if fused:
        return stock(input, split_sizes, sorted_idxs, probs, fused)
    sizes, order = torch.as_tensor(split_sizes).long().cpu(), sorted_idxs.cpu()
    if bool((order.diff() > 0).all()):
        return input, probs
    moves = (sizes.cumsum(0)[order] - sizes[order].cumsum(0)).repeat_interleave(sizes[order])
    rows = to_device(moves + torch.arange(len(moves)), input.device)
    return input.index_select(0, rows), None if probs is None else probs.index_select(0, rows)


def _packed_rotary(
    t: Tensor, cu_seqlens: Tensor, freqs: Tensor, cp_group: Any, **how: Any
) -> object:
    """In a step, `freqs` has the positions of the longest sequence."""
    _, positions = packed_positions(cu_seqlens, len(t), cp_group)
    return rope_utils._apply_rotary_pos_emb_bshd(t[:, None], freqs[positions], **how).squeeze(1)


@wrapping("speed", Scope.STEP, ".transformer.moe.token_dispatcher:sort_chunks_by_idxs")
def chunks_sorted_at_once(stock: Any) -> object:
    """Sorts the tokens of all experts in one call, where Megatron loops over the experts."""
    return functools.partial(_sorted_chunks, stock)


@functools.cache
def _loops_over_sequences(rotate: Any) -> bool:
    """Newer Megatron is told the longest sequence, and needs no loop and no wait for the host."""
    return "max_seqlen" not in inspect.signature(rotate).parameters


@wrapping("speed", Scope.STEP, f"{_ROTARY}_thd", uses=(f"{_ROTARY}_bshd",))
def packed_rotary(stock: Any) -> object:
    """Rotates a packed row in one call, where Megatron loops over its sequences."""
    return _packed_rotary if _loops_over_sequences(stock) else stock


def fewer_calls(chunk: Chunk) -> Bindings:
    # An overlapped reduction counts on each parameter's hook getting a gradient.
    in_place = is_ddp(chunk) and not chunk.ddp_config.overlap_grad_reduce
    experts = grouped_experts(in_place=in_place) + chunks_sorted_at_once()
    return experts + lean_swiglu() + packed_rotary()


def _norm(_size: int, _flag: Tensor, lists: list[list[Tensor]], *unused: object) -> object:
    # The precision-aware optimizer's gradients may be in bf16.
    dtype = torch.float32 if any(grad.itemsize < 4 for grad in lists[0]) else None
    norms = torch._foreach_norm(lists[0], dtype=dtype)
    return torch.linalg.vector_norm(torch.stack(norms)).float()[None], None


def _scale(_size: int, _flag: Tensor, lists: list[list[Tensor]], factor: float) -> None:
    if lists[0]:  # clipping scales the gradients in place
        torch._foreach_mul_(lists[0], factor)


@patch(
    "speed",
    Scope.STEP,
    *under(".optimizer.clip_grads:", "l2_norm_impl", "multi_tensor_scale_impl"),
    uses=(
        *under(".utils:", "local_multi_tensor_l2_norm", "local_multi_tensor_scale"),
        *under("torch:", "_foreach_norm", "_foreach_mul_"),
    ),
)
def clipping_at_once() -> list[Change]:
    """Measures and clips all gradients in a few calls. Megatron's own fallbacks wait for the host
    once for each gradient, and copy it to clip it."""
    own = {
        "l2_norm_impl": (utils.local_multi_tensor_l2_norm, _norm),
        "multi_tensor_scale_impl": (utils.local_multi_tensor_scale, _scale),
    }
    names = {name: new for name, (old, new) in own.items() if getattr(clip_grads, name) is old}
    return [(clip_grads, names)]


def fewer_optimizer_calls() -> Bindings:
    return clipping_at_once() + copies_by_bucket()
