"""Qwen3-MoE: Qwen3 with experts in some or all layers."""

from pgkit.families.family import ROUTER, Family
from pgkit.families.qwen2 import QWEN

FAMILY = Family(
    "qwen3_moe",
    "Qwen3MoeForCausalLM",
    {**QWEN, **ROUTER, "decoder_sparse_step": 1, "mlp_only_layers": None}
    | {"num_key_value_heads": 4, "attention_bias": False, "norm_topk_prob": False}
    | {"num_local_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768},
    fixed={"qk_norm": True},
    window="all",
    experts_field="num_experts",
)
