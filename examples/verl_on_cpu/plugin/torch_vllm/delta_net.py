"""The convolution and the recurrence of a gated delta net, one token at a time."""

import itertools

import torch
from torch import Tensor
from torch.nn import Module
from torch.nn.functional import conv1d, silu, softplus
from vllm.forward_context import get_forward_context
from vllm.model_executor.layers.mamba.mamba_utils import is_conv_state_dim_first
from vllm.utils.torch_utils import LayerNameType, _resolve_layer_name


def run_delta_net(
    mixed_qkv: Tensor, b: Tensor, a: Tensor, core_attn_out: Tensor, layer_name: LayerNameType
) -> None:
    context = get_forward_context()
    if context.attn_metadata is None:  # a warm-up
        return
    layer = context.no_compile_layers[_resolve_layer_name(layer_name)]
    batch, (recent, states) = context.attn_metadata[layer.prefix], layer.kv_cache
    if batch.spec_sequence_masks is not None:
        raise NotImplementedError("Speculative decoding has no torch kernel for delta nets here.")
    recent = recent if is_conv_state_dim_first() else recent.mT
    bounds = itertools.pairwise(batch.non_spec_query_start_loc.tolist())
    for request, own in enumerate(itertools.starmap(slice, bounds)):
        slot = batch.non_spec_state_indices_tensor[request]
        if batch.has_initial_state is not None and not batch.has_initial_state[request]:
            recent[slot], states[slot] = 0, 0
        inputs = torch.cat([recent[slot], mixed_qkv[own].T], dim=1)
        recent[slot] = inputs[:, -recent.shape[-1] :]
        mixed = silu(conv1d(inputs, layer.conv1d.weight, layer.conv1d.bias, groups=len(inputs))).T
        core_attn_out[own], states[slot] = _recur(layer, mixed, b[own], a[own], states[slot])


def _recur(
    layer: Module, mixed: Tensor, b: Tensor, a: Tensor, state: Tensor
) -> tuple[Tensor, Tensor]:
    """The outputs and the last state, which is [head, value channel, key channel]."""
    queries, keys, values = (each[0].float() for each in layer.rearrange_mixed_qkv(mixed))
    queries, keys = (_unit(each, heads=len(state)) for each in (queries, keys))
    decays = (-layer.A_log.float().exp() * softplus(a.float() + layer.dt_bias)).exp()
    outputs = []
    steps = zip(queries, keys, values, decays, b.float().sigmoid(), strict=True)
    for query, key, value, decay, rate in steps:
        state = state * decay[:, None, None]
        error = value - torch.einsum("hvk,hk->hv", state, key)
        state = state + torch.einsum("h,hv,hk->hvk", rate, error, key)
        outputs.append(torch.einsum("hvk,hk->hv", state, query))
    return torch.stack(outputs) * keys.shape[-1] ** -0.5, state


def _unit(vectors: Tensor, heads: int) -> Tensor:
    scaled = vectors * (vectors.square().sum(-1, keepdim=True) + 1e-6).rsqrt()
    return scaled.repeat_interleave(heads // vectors.shape[1], dim=1)
