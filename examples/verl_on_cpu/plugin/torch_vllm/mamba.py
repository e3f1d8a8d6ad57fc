"""The convolution and the recurrence of Mamba-2, one token at a time."""

import itertools
from collections.abc import Iterator

import torch
from torch import Tensor
from torch.nn.functional import conv1d, silu, softplus
from vllm.forward_context import get_forward_context
from vllm.model_executor.layers.mamba.mamba_mixer2 import MambaMixer2
from vllm.model_executor.layers.mamba.mamba_utils import is_conv_state_dim_first
from vllm.v1.attention.backends.mamba2_attn import Mamba2AttentionMetadata


def run_mamba(layer: MambaMixer2, projected_states: Tensor, output: Tensor) -> None:
    batches = get_forward_context().attn_metadata
    if batches is None:  # a warm-up
        return
    if layer.num_spec or layer.cache_config.mamba_cache_mode == "all":
        raise NotImplementedError(
            "Speculative decoding and mamba_cache_mode='all' have no torch kernel for Mamba here."
        )
    recent, states = layer.kv_cache
    recent = recent if is_conv_state_dim_first() else recent.mT
    widths = [layer.tped_intermediate_size, layer.tped_conv_size, layer.tped_dt_size]
    _gate, unmixed, steps = projected_states.split(widths, dim=-1)
    weight = layer.conv_weights[:, None]
    for own, slot, continues in _requests(batches[layer.prefix]):
        if not continues:
            recent[slot], states[slot] = 0, 0
        inputs = torch.cat([recent[slot], unmixed[own].T], dim=1)
        recent[slot] = inputs[:, -recent.shape[-1] :]
        mixed = silu(conv1d(inputs, weight, layer.conv1d.bias, groups=len(inputs))).T
        output[own], states[slot] = _recur(layer, mixed, steps[own], states[slot])


def _requests(batch: Mamba2AttentionMetadata) -> Iterator[tuple[slice, int, bool]]:
    """Each one's tokens, its place in the cache, and whether that holds its earlier tokens."""
    for token in range(batch.num_decodes):
        yield slice(token, token + 1), int(batch.state_indices_tensor_d[token]), True
    if batch.num_prefills:
        bounds = (batch.query_start_loc_p + batch.num_decode_tokens).tolist()
        tokens = itertools.starmap(slice, itertools.pairwise(bounds))
        slots, continues = batch.state_indices_tensor_p, batch.has_initial_states_p
        yield from zip(tokens, slots.tolist(), continues.tolist(), strict=True)


def _recur(
    layer: MambaMixer2, mixed: Tensor, steps: Tensor, state: Tensor
) -> tuple[Tensor, Tensor]:
    """The outputs and the last state, which is [head, value channel, key channel]."""
    heads, _, key_size = state.shape
    values, *grouped = layer.split_hidden_states_B_C_fn(mixed.float())
    values = values.unflatten(-1, (heads, -1))
    grouped = [each.unflatten(-1, (-1, key_size)) for each in grouped]
    keys, queries = (each.repeat_interleave(heads // each.shape[1], dim=1) for each in grouped)
    steps = softplus(steps.float() + layer.dt_bias)
    outputs = []
    for query, key, value, step in zip(queries, keys, values, steps, strict=True):
        state = state * (step * layer.A).exp()[:, None, None]
        state = state + torch.einsum("h,hv,hk->hvk", step, value, key)
        outputs.append(torch.einsum("hvk,hk->hv", state, query) + layer.D[:, None] * value)
    return torch.stack(outputs).flatten(1), state
