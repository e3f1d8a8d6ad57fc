"""Put the torch kernels where vLLM looks for its compiled ones."""

import operator

import torch
from vllm import _custom_ops
from vllm.lora.layers.fused_moe import FusedMoEWithLoRA
from vllm.lora.punica_wrapper.punica_cpu import PunicaWrapperCPU
from vllm.model_executor.layers.fused_moe import FusedMoEConfig, cpu_fused_moe
from vllm.model_executor.layers.fused_moe.activation import MoEActivation
from vllm.model_executor.layers.mamba.mamba_mixer2 import MambaMixer2
from vllm.model_executor.layers.mamba.ops.cpu import gdn_attention
from vllm.model_executor.models import registry
from vllm.v1.attention.backends.cpu_attn import CPUAttentionMetadataBuilder

from torch_vllm import adapters, attention, delta_net, experts, mamba


def _nothing(*args: object, **kwargs: object) -> None:
    return None


def supply_kernels() -> None:
    torch.compiler.set_stance("force_eager")  # or else some of vLLM's helpers need a C++ compiler
    compiled = torch.ops._C
    compiled.init_cpu_memory_env = _nothing
    compiled.gelu_and_mul = compiled.gelu_tanh_and_mul = None  # looked up, and never called
    compiled.compute_slot_mapping_kernel_impl = attention.find_slots
    _custom_ops.cpu_attn_get_scheduler_metadata = _nothing
    CPUAttentionMetadataBuilder.build = attention.describe_batch
    _custom_ops.cpu_attn_reshape_and_cache = attention.write_cache
    _custom_ops.cpu_attention_with_kv_cache = attention.attend
    cpu_fused_moe.CPUFusedMOE.forward_torch = staticmethod(experts.run_experts)
    cpu_fused_moe._CPU_MOE_ACT_FN[MoEActivation.RELU2_NO_MUL] = experts.squared_relu
    FusedMoEConfig.__post_init__ = experts.complete_config
    PunicaWrapperCPU.add_expand = adapters.add_expand
    FusedMoEWithLoRA.__init__ = experts.wrap_experts
    FusedMoEWithLoRA.set_mapping = experts.connect_adapters
    gdn_attention.cpu_gdn_attention_core = delta_net.run_delta_net
    MambaMixer2.conv_ssm_forward = mamba.run_mamba
    torch.cpu._is_amx_tile_supported = lambda: False  # or else vLLM packs weights for AMX kernels
    # vLLM imports a model's class in another interpreter, only so as not to initialise CUDA.
    registry._run_in_subprocess = operator.call
