"""What describes a model family. Each family has a module of its own, listed in registry.py."""

from collections.abc import Mapping
from typing import Literal

import attrs

from pgkit._core.families import table
from pgkit._core.families.architecture import Architecture


@attrs.frozen(eq=False)
class Family:
    """One `model_type`.

    Attributes:
        model_class: Its causal language model in transformers.
        defaults: The optional fields that transformers reads for it, with their defaults.
        fixed: What it always does, under the field that lets other families choose.
        window: Which layers `sliding_window` applies to.
        attention: The weights of a layer's attention. `mlp` and `moe` give the rest of a layer's.
        experts_field: The name under which transformers 4 reads the number of experts.
    """

    model_type: str
    model_class: str
    defaults: Mapping[str, object]
    fixed: Mapping[str, object] = attrs.Factory(dict)
    window: Literal["none", "all", "by_layer"] = "none"
    attention: table.Rows = table.attention
    mlp: table.Rows = table.gated_mlp
    moe: table.Rows = table.routed_experts
    experts_field: str | None = None

    def layer(self, model: Architecture, *, sparse: bool) -> list[table.WeightRow]:
        return self.attention(model) + (self.moe if sparse else self.mlp)(model)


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
COMMON = {
    "head_dim": None,
    "hidden_act": "silu",
    "rms_norm_eps": 1e-6,
    "initializer_range": 0.02,
    "attention_dropout": 0.0,
    "tie_word_embeddings": False,
    "rope_theta": 1e4,
}
ROUTER = {"output_router_logits": False, "router_aux_loss_coef": 0.001}
