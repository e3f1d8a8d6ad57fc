"""Qwen2-MoE: Qwen2 with experts, and a gated one that all tokens share."""

from pgkit.families.family import ROUTER, Family
from pgkit.families.qwen2 import QWEN, is_later

FAMILY = Family(
    "qwen2_moe",
    "Qwen2MoeForCausalLM",
    {**QWEN, **ROUTER, "max_window_layers": 28, "num_key_value_heads": 16, "qkv_bias": True}
    | {"decoder_sparse_step": 1, "mlp_only_layers": None, "norm_topk_prob": False}
    | {"num_local_experts": 60, "num_experts_per_tok": 4, "moe_intermediate_size": 1408}
    | {"shared_expert_intermediate_size": 5632},
    window=lambda config, layer: layer % 2 == 0 and not is_later(config, layer),
    experts_field="num_experts",
)
