"""What a built model holds, and what its config's settings mean for it."""

import torch
import torch.distributed as dist
from megatron.core.transformer import TransformerConfig

from pgkit.collections import ProcessGroupCollection
from pgkit.protocols import Config

# Words in Megatron's errors that do not name the field that they are about.
_FIELD_OF_WORDS = {
    "zero_centered_gamma": "layernorm_zero_centered_gamma",
    "persist_layer_norm": "persist_layer_norm",
    "memory_efficient_layer_norm": "memory_efficient_layer_norm",
    "gradient_accumulation_fusion": "gradient_accumulation_fusion",
    "Only LayerNorm": "normalization",
    "Softmax type": "softmax_type",
    "NVTE_": "attention_backend",
    "mHC": "enable_mhc_connections",
    "Hash-routed": "moe_num_hash_layers",
    "wide_residual": "wide_residual",
    "MTP KL": "mtp_kl_loss_weight",
    "instantiating MultiTokenPrediction": "mtp_num_layers",
    "MLASelfAttention": "multi_latent_attention",
    "v_head_dim": "multi_latent_attention",
    "get_config_for_layer": "heterogeneous_block_specs",
    "Context parallelism": "context_parallel_size",
}


def parts_of(chunk: torch.nn.Module) -> set[str]:
    """The names of a chunk's classes and their bases, and of a few parts that have no class."""
    parts = {base.__name__ for kind in set(map(type, chunk.modules())) for base in kind.__mro__}
    for name, module in chunk.named_modules():
        if name.endswith(("q_layernorm", "kv_layernorm")) and list(module.parameters()):
            parts.add("query norm")
        if name.endswith(".linear_fc1") and ".experts." not in name:
            parts.add("dense MLP")
        slot = name.rpartition(".")[2]
        if slot in ("mlp", "self_attention") and not type(module).__module__.startswith(
            "megatron."
        ):
            parts.add(f"own {slot}")
    return parts


def field_blamed_by(error: Exception, config: TransformerConfig) -> str | None:
    """The field that an error from one of Megatron's constructors is about, if it is known."""
    fields = (field for words, field in _FIELD_OF_WORDS.items() if words in str(error))
    return next((field for field in fields if getattr(config, field, None)), None)


def setting_that_skips_hooks(config: TransformerConfig) -> str | None:
    """A setting under which a chunk is trained without a call of its `forward`."""
    if config.overlap_moe_expert_parallel_comm:
        return "overlap_moe_expert_parallel_comm=True"  # runs build_schedule_plan's pieces
    if config.cuda_graph_impl != "none" and "full_iteration" in (
        f"{config.cuda_graph_impl} {config.cuda_graph_scope}"
    ):
        return "a full_iteration CUDA graph"
    return None


def experts_need_equal_sizes(config: Config, groups: ProcessGroupCollection) -> bool:
    if not getattr(config, "num_moe_experts", None):
        return False
    fixed = (
        config.moe_token_dispatcher_type == "allgather" or config.moe_pad_expert_input_to_capacity
    )
    peers = dist.get_process_group_ranks(groups.tp_ep)
    return bool(fixed) and len({groups.layout.coords(peer).dp for peer in peers}) > 1
