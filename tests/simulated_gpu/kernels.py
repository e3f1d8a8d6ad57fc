"""The kernels that only a GPU has, in plain torch and with a GPU's limits."""

import functools
import inspect
import warnings

import torch
from torch.nn.attention import varlen

from tests.simulated_gpu.records import note_kernel

_FLASH_HEAD_LIMIT = 256
_library = torch.library.Library("aten", "IMPL")
_stock_varlen_attn = varlen.varlen_attn


def install():
    composites = {
        "scaled_dot_product_attention": _attention,
        "softmax.int": functools.partial(_softmax, torch._softmax),
        "log_softmax.int": functools.partial(_softmax, torch._log_softmax),
    }
    if torch.version.cuda:  # only that build has a fused one
        composites["rms_norm"] = _rms_norm
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # torch reports that a kernel is replaced
        for name, kernel in composites.items():
            _library.impl(name, kernel, "AutogradCUDA")
            _library.impl(name, kernel, "CUDA")
        _library.impl("native_dropout", _dropout, "CUDA", allow_override=True)
    varlen.varlen_attn = _varlen_attn


def _attention(
    query,
    key,
    value,
    attn_mask=None,
    dropout_p=0.0,
    is_causal=False,
    *,
    scale=None,
    enable_gqa=False,
):
    if not query.dtype == key.dtype == value.dtype:
        raise RuntimeError("Expected query, key, and value to have the same dtype")
    note_kernel(_chosen_kernel(query, key, value, attn_mask, is_causal))
    if attn_mask is not None and attn_mask.dtype == torch.bool:
        bias = torch.zeros_like(attn_mask, dtype=query.dtype)
        attn_mask = bias.masked_fill(~attn_mask, -torch.inf)
    return torch.ops.aten._scaled_dot_product_attention_math(
        query, key, value, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa
    )[0]


def _chosen_kernel(query, key, value, mask, is_causal):
    """The choice of torch's sdp_utils.cpp, without cuDNN, which only some GPUs and versions try."""
    inputs, allowed = (query, key, value), torch.backends.cuda
    can_fuse = all(x.dim() == 4 and x.stride(-1) == 1 and len(x) == len(query) for x in inputs)
    fits_flash = (
        query.itemsize == 2
        and mask is None
        and query.size(-1) == value.size(-1) <= _FLASH_HEAD_LIMIT
        and not (is_causal and query.size(-2) != key.size(-2))
    )
    if can_fuse and fits_flash and allowed.flash_sdp_enabled():
        return "flash"
    fits_efficient = (
        can_fuse
        and query.itemsize <= 4
        and query.size(1) == key.size(1) == value.size(1)
        and all(x.size(-1) * x.itemsize % 16 == 0 for x in inputs)
        and (mask is None or mask.stride(-1) == 1)
    )
    if fits_efficient and allowed.mem_efficient_sdp_enabled():
        return "efficient"
    if allowed.math_sdp_enabled():
        return "math"
    raise RuntimeError("No available kernel. Aborting execution.")


@functools.wraps(_stock_varlen_attn)
def _varlen_attn(query, *args, **kwargs):
    if not query.is_cuda:
        return _stock_varlen_attn(query, *args, **kwargs)
    # This refuses the keywords that the installed torch lacks.
    return _packed_attention(
        **inspect.signature(_varlen_attn).bind(query, *args, **kwargs).arguments
    )


def _packed_attention(
    query,
    key,
    value,
    cu_seq_q,
    cu_seq_k,
    max_q,
    max_k,
    scale=None,
    window_size=(-1, -1),
    enable_gqa=False,
):
    size = query.size(-1)
    assert query.dtype == key.dtype == value.dtype, "FlashAttention takes one dtype"
    assert query.itemsize == 2, "FlashAttention takes only fp16 and bf16"
    assert size == value.size(-1) <= _FLASH_HEAD_LIMIT, "FlashAttention has no such head size"
    assert size % 8 == 0, "FlashAttention has no such head size"
    assert all(x.stride(-1) == 1 for x in (query, key, value)), "a head must be contiguous"
    assert enable_gqa or query.size(1) == key.size(1), "grouped heads need enable_gqa"
    note_kernel("varlen")

    # Within a sequence, the last query lines up with the last key.
    query_sequence, query_from_end = _places(query, cu_seq_q, max_q)
    key_sequence, key_from_end = _places(key, cu_seq_k, max_k)
    behind = key_from_end - query_from_end[:, None]
    back, ahead = (len(query) + len(key) if side < 0 else side for side in window_size)
    hidden = (query_sequence[:, None] != key_sequence) | (behind > back) | (-behind > ahead)
    heads = [x.float().transpose(0, 1) for x in (query, key, value)]
    bias = torch.zeros_like(hidden, dtype=torch.float32).masked_fill(hidden, -torch.inf)
    context = torch.ops.aten._scaled_dot_product_attention_math(
        *heads, bias, scale=scale, enable_gqa=True
    )[0]
    return context.transpose(0, 1).to(query.dtype).contiguous()


def _places(tokens, bounds, longest):
    """Each token's sequence, and how far it is from that sequence's end."""
    assert bounds.device == tokens.device, "the sequences' bounds must be on the tokens' device"
    assert bounds.dtype == torch.int32, "the sequences' bounds must be int32"
    on_host = torch.ops.simulated_gpu.on_host(bounds)
    assert on_host[-1] == len(tokens), f"the bounds {on_host} do not cover {len(tokens)} tokens"
    assert on_host.diff().max() <= longest, f"{on_host} has a sequence longer than {longest}"
    position = torch.arange(len(tokens), device=tokens.device)
    sequence = torch.searchsorted(bounds.long(), position, right=True)
    return sequence, bounds[sequence] - position


def _softmax(kernel, x, dim, dtype=None):
    """A GPU widens fp16 inside the kernel, which the CPU's kernel cannot."""
    return kernel(x.to(dtype or x.dtype), dim, False)


def _dropout(x, p, train):
    if train is False:
        return x.clone(), torch.ones_like(x, dtype=torch.bool)
    kept = torch.empty_like(x).bernoulli_(1 - p)
    return x * kept * (0 if p == 1 else 1 / (1 - p)), kept.bool()


def _rms_norm(x, shape, weight=None, eps=None):
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    eps = torch.finfo(wide.dtype).eps if eps is None else eps
    normed = wide * (wide.square().mean(tuple(range(-len(shape), 0)), keepdim=True) + eps).rsqrt()
    return (normed if weight is None else normed * weight).type_as(x)
