"""The model families: what their configs may say, and what their weights are called."""

from collections.abc import Mapping
from typing import Any, Literal

import attrs

# Megatron's checkpoint key, and the Hugging Face weights whose rows it holds, in their order.
Names = Mapping[str, tuple[str, ...]]

EMBEDDING, OUTPUT = "embedding.word_embeddings.weight", "output_layer.weight"
MODEL_NAMES: Names = {
    EMBEDDING: ("model.embed_tokens.weight",),
    "decoder.final_layernorm.weight": ("model.norm.weight",),
    OUTPUT: ("lm_head.weight",),
}


def _linear(key: str, *names: str) -> dict[str, tuple[str, ...]]:
    return {f"{key}.{kind}": tuple(f"{n}.{kind}" for n in names) for kind in ("weight", "bias")}


_DENSE_LAYER = {
    "self_attention.linear_qkv.layer_norm_weight": ("input_layernorm.weight",),
    **_linear("self_attention.linear_qkv", *(f"self_attn.{x}_proj" for x in "qkv")),
    **_linear("self_attention.linear_proj", "self_attn.o_proj"),
    "self_attention.q_layernorm.weight": ("self_attn.q_norm.weight",),
    "self_attention.k_layernorm.weight": ("self_attn.k_norm.weight",),
    "mlp.linear_fc1.layer_norm_weight": ("post_attention_layernorm.weight",),
    **_linear("mlp.linear_fc1", "mlp.gate_proj", "mlp.up_proj"),
    **_linear("mlp.linear_fc2", "mlp.down_proj"),
}


def _moe_layer(block: str, gate: str, up: str, down: str) -> Names:
    expert = f"{block}.experts.{{expert}}"
    return _DENSE_LAYER | {
        "mlp.router.weight": (f"{block}.gate.weight",),
        "mlp.experts.experts.linear_fc1.weight": (
            f"{expert}.{gate}.weight",
            f"{expert}.{up}.weight",
        ),
        "mlp.experts.experts.linear_fc2.weight": (f"{expert}.{down}.weight",),
    }


# transformers 5 keeps a layer's experts in one tensor, and saves them so only if asked to.
FUSED_MOE_NAMES = {
    "mlp.router.weight": "mlp.gate.weight",
    "mlp.experts.experts.linear_fc1.weight": "mlp.experts.gate_up_proj",
    "mlp.experts.experts.linear_fc2.weight": "mlp.experts.down_proj",
}


@attrs.frozen(eq=False)
class Family:
    """One `model_type`.

    Attributes:
        model_class: Its causal language model in transformers.
        defaults: The optional fields that transformers reads for it, with their defaults.
        fixed: What it always does, under the field that lets other families choose.
        window: Which layers `sliding_window` applies to.
        layer_names: The weights of a layer, as they are named on disk.
    """

    model_class: str
    defaults: Mapping[str, Any]
    fixed: Mapping[str, Any] = attrs.field(factory=dict)
    window: Literal["none", "all", "by_layer"] = "none"
    layer_names: Names = _DENSE_LAYER


REQUIRED = (
    "vocab_size",
    "hidden_size",
    "intermediate_size",
    "num_hidden_layers",
    "num_attention_heads",
)
# What a field amounts to in a family that does not read it.
UNREAD = {
    "attention_bias": False,
    "qkv_bias": False,
    "mlp_bias": False,
    "qk_norm": False,
    "use_sliding_window": True,
    "num_local_experts": 0,
    "moe_intermediate_size": None,
    "decoder_sparse_step": 1,
    "mlp_only_layers": None,
    "norm_topk_prob": True,
    "router_jitter_noise": 0.0,
}
_ALL = {
    "head_dim": None,
    "hidden_act": "silu",
    "rms_norm_eps": 1e-6,
    "initializer_range": 0.02,
    "attention_dropout": 0.0,
    "tie_word_embeddings": False,
    "rope_theta": 1e4,
}
_MISTRAL = _ALL | {"num_key_value_heads": 8, "max_position_embeddings": 131072}
_QWEN = _ALL | {
    "num_key_value_heads": 32,
    "max_position_embeddings": 32768,
    "use_sliding_window": False,
    "sliding_window": 4096,
}
_ROUTER = {"output_router_logits": False, "router_aux_loss_coef": 0.001}

# Other models, whose names are one letter from a family's.
LOOKALIKES = ("llava", "llada", "llasa")

FAMILIES = {
    "llama": Family(
        "LlamaForCausalLM",
        _ALL
        | {"num_key_value_heads": None, "max_position_embeddings": 2048}
        | {"attention_bias": False, "mlp_bias": False},
    ),
    "mistral": Family("MistralForCausalLM", _MISTRAL | {"sliding_window": 4096}, window="all"),
    "qwen2": Family(
        "Qwen2ForCausalLM",
        _QWEN | {"max_window_layers": 28},
        fixed={"qkv_bias": True},
        window="by_layer",
    ),
    "qwen3": Family(
        "Qwen3ForCausalLM",
        _QWEN | {"max_window_layers": 28, "head_dim": 128, "attention_bias": False},
        fixed={"qk_norm": True},
        window="by_layer",
    ),
    "mixtral": Family(
        "MixtralForCausalLM",
        _MISTRAL
        | _ROUTER
        | {"rms_norm_eps": 1e-5, "rope_theta": 1e6, "sliding_window": None}
        | {"num_local_experts": 8, "num_experts_per_tok": 2, "router_jitter_noise": 0.0},
        window="all",
        layer_names=_moe_layer("block_sparse_moe", "w1", "w3", "w2"),
    ),
    "qwen3_moe": Family(
        "Qwen3MoeForCausalLM",
        _QWEN
        | _ROUTER
        | {"num_key_value_heads": 4, "attention_bias": False, "norm_topk_prob": False}
        | {"num_local_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768}
        | {"decoder_sparse_step": 1, "mlp_only_layers": None},
        fixed={"qk_norm": True},
        window="all",
        layer_names=_moe_layer("mlp", "gate_proj", "up_proj", "down_proj"),
    ),
}
