"""Attention over vLLM's paged cache, which is [block, head, place in the block, channel]."""

import itertools
from typing import Any

import torch
from torch import Tensor
from vllm.v1.attention.backend import CommonAttentionMetadata
from vllm.v1.attention.backends.cpu_attn import CPUAttentionMetadata, CPUAttentionMetadataBuilder

_describe_batch = CPUAttentionMetadataBuilder.build


def describe_batch(
    self: CPUAttentionMetadataBuilder,
    common_prefix_len: int,
    common_attn_metadata: CommonAttentionMetadata,
    **options: Any,
) -> CPUAttentionMetadata:
    """vLLM's CPU backend drops the images' places, so they travel in a field that is free here."""
    batch = _describe_batch(self, common_prefix_len, common_attn_metadata, **options)
    batch.scheduler_metadata = common_attn_metadata.mm_req_doc_ranges or {}
    return batch


def find_slots(
    bounds: Tensor, positions: Tensor, block_table: Tensor, slots: Tensor, block_size: int
) -> None:
    """Write each new token's place in the cache to `slots`."""
    for request, (start, end) in enumerate(itertools.pairwise(bounds.tolist())):
        own = positions[start:end]
        slots[start:end] = block_table[request, own // block_size] * block_size + own % block_size


def write_cache(
    key: Tensor,
    value: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    slots: Tensor,
    *unused: object,
    kv_cache_dtype: str,
    **scales: float,
) -> None:
    if kv_cache_dtype != "auto":
        raise NotImplementedError(f"kv_cache_dtype={kv_cache_dtype!r} has no torch kernel here.")
    slots, block_size = slots[: len(key)], key_cache.shape[2]
    for new, cache in ((key, key_cache), (value, value_cache)):
        cache[slots // block_size, :, slots % block_size] = new[: len(slots)]


def attend(
    *,
    query: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    output: Tensor,
    query_start_loc: Tensor,
    seq_lens: Tensor,
    block_table: Tensor,
    scale: float,
    causal: bool,
    sliding_window: int,
    softcap: float,
    alibi_slopes: Tensor | None,
    s_aux: Tensor | None,
    scheduler_metadata: dict[int, list[tuple[int, int]]],
    **unused: object,
) -> None:
    """`s_aux` has each head's sink, which takes a share of the softmax and gives no value.

    `scheduler_metadata` has each request's images whose tokens all see each other, as in Gemma 3.
    """
    if not causal or softcap or alibi_slopes is not None:
        raise NotImplementedError("The torch kernel is causal, and has no soft cap or ALiBi.")
    heads = query.shape[1]
    for request, (start, end) in enumerate(itertools.pairwise(query_start_loc.tolist())):
        length = int(seq_lens[request])
        keys = _read(key_cache, block_table[request], length, heads)
        scores = torch.einsum("qhc,khc->hqk", query[start:end].float(), keys) * scale
        visible = torch.ones(length, length, dtype=torch.bool).tril()
        if sliding_window > 0:
            visible = visible.triu(1 - sliding_window)
        for first, last in scheduler_metadata.get(request, ()):
            visible[first : last + 1, first : last + 1] = True
        scores.masked_fill_(~visible[start - end :], -torch.inf)
        total = scores.logsumexp(-1, keepdim=True)
        if s_aux is not None:
            total = total.logaddexp(s_aux.float().view(heads, 1, 1))
        values = _read(value_cache, block_table[request], length, heads)
        if sliding_window > 0:  # blocks behind the window have been given up, and hold anything
            values[~visible[start - end :].any(0)] = 0
        output[start:end] = torch.einsum("hqk,khc->qhc", (scores - total).exp(), values)


def _read(cache: Tensor, blocks: Tensor, length: int, heads: int) -> Tensor:
    """One request's keys or values, as [token, query head, channel]."""
    positions, block_size = torch.arange(length), cache.shape[2]
    own = cache[blocks[positions // block_size], :, positions % block_size]
    return own.float().repeat_interleave(heads // own.shape[1], dim=1)
