"""Routed experts with adapters or without a gate, which vLLM computes only on a GPU.

vLLM's own code still reads an adapter, checks it, and lays it into its buffers.
"""

import contextlib

import torch
from torch import Tensor
from torch.nn import Module
from torch.nn.functional import linear, silu
from vllm.lora.layers.base import BaseLayerWithLoRA
from vllm.lora.layers.fused_moe import FusedMoEWithLoRA
from vllm.model_executor.layers.fused_moe import FusedMoEConfig, MoERunner, cpu_fused_moe
from vllm.model_executor.layers.fused_moe.activation import MoEActivation

_complete_config = FusedMoEConfig.__post_init__


def run_experts(
    layer: Module,
    hidden: Tensor,
    shares: Tensor,
    choices: Tensor,
    activation: MoEActivation,
    global_experts: int,
    weighs_input: bool,
) -> Tensor:
    """This rank's part of each token's weighted sum over the experts that it chose."""
    if weighs_input:
        raise NotImplementedError("The torch kernel weighs the experts' outputs only.")
    if layer.expert_map is not None:
        choices = layer.expert_map[choices]
    adapters = vars(layer).get("adapters")
    output = torch.zeros_like(hidden)
    for expert in range(len(layer.w13_weight)):
        tokens, turns = (choices == expert).nonzero(as_tuple=True)
        slots = adapters.punica_wrapper.token_lora_indices[tokens] if adapters else None
        inner = _project(layer, "w13", expert, hidden[tokens], slots)
        outer = _project(layer, "w2", expert, _activate(inner, activation), slots)
        output.index_add_(0, tokens, (outer * shares[tokens, turns, None]).to(output.dtype))
    return output


def _project(layer: Module, name: str, expert: int, inputs: Tensor, slots: Tensor | None) -> Tensor:
    """`slots` has each token's adapter, or -1 for none."""
    bias = getattr(layer, f"{name}_bias", None)
    weight = getattr(layer, f"{name}_weight")[expert]
    output = linear(inputs, weight, None if bias is None else bias[expert])
    if slots is None:
        return output
    a_parts, b_parts = (getattr(layer.adapters, f"{name}_lora_{each}_stacked") for each in "ab")
    for slot in set(slots.tolist()) - {-1}:
        own = slots == slot
        parts = [
            linear(linear(inputs[own], a[slot, expert]), b[slot, expert])
            for a, b in zip(a_parts, b_parts, strict=True)
        ]
        output[own] += torch.cat(parts, dim=-1)
    return output


def _activate(inner: Tensor, activation: MoEActivation) -> Tensor:
    if activation is not MoEActivation.SILU:  # vLLM's own for that works only while a model loads
        return cpu_fused_moe._CPU_MOE_ACT_FN[activation](inner)
    gate, up = inner.chunk(2, dim=-1)
    return silu(gate) * up


def squared_relu(inner: Tensor) -> Tensor:
    return inner.relu().square()


def complete_config(self: FusedMoEConfig) -> None:
    """vLLM's last step here says that a CPU has no kernel for experts without a gate."""
    with contextlib.suppress(NotImplementedError):
        _complete_config(self)


def wrap_experts(self: FusedMoEWithLoRA, base_layer: MoERunner) -> None:
    """What vLLM's buffers need to know, without its choice of a Triton kernel."""
    BaseLayerWithLoRA.__init__(self)
    self.base_layer, self.moe_config = base_layer, base_layer.moe_config
    parallel = self.moe_config.moe_parallel_config
    self.tp_size, self.tp_rank, self.device = parallel.tp_size, parallel.tp_rank, "cpu"
    self._w13_slices = 2  # gate and up
    self._shared_experts = base_layer._shared_experts
    self.n_slices = 3 * self.local_num_experts


def connect_adapters(self: FusedMoEWithLoRA, punica_wrapper: object) -> None:
    if self.fully_sharded:
        raise NotImplementedError("fully_sharded_loras has no torch kernel for experts here.")
    self.punica_wrapper = punica_wrapper
    vars(self.base_layer.routed_experts)["adapters"] = self  # not as a child, which is a cycle
