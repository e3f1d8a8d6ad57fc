"""Qwen3.5-MoE: Qwen3.5 with experts in every layer, and a gated one that all tokens share."""

import attrs

from pgkit.arguments import Json
from pgkit.families.architecture import Architecture
from pgkit.families.family import ROUTER
from pgkit.families.qwen3_5_text import FAMILY as _DENSE
from pgkit.families.reads import Fields


def _settings(config: Json, model: Architecture) -> Json:
    Fields(config).count("num_local_experts")  # transformers builds both, even if empty
    Fields(config).count("shared_expert_intermediate_size")
    return dict(_DENSE.settings(config, model))


FAMILY = attrs.evolve(
    _DENSE,
    model_type="qwen3_5_moe_text",
    model_class="Qwen3_5MoeForCausalLM",
    defaults={**_DENSE.defaults, **ROUTER, "num_key_value_heads": 2}
    | {"num_local_experts": 256, "num_experts_per_tok": 8, "moe_intermediate_size": 512}
    | {"shared_expert_intermediate_size": 512}
    | {"intermediate_size": 512},  # its configs have none, and no layer uses it
    # Qwen3-Next has the first three, and transformers passes over them here.
    only={**_DENSE.only, "norm_topk_prob": True, "mlp_only_layers": [], "decoder_sparse_step": 1}
    | {"mtp_use_dedicated_embeddings": False},
    settings=_settings,
    experts_field="num_experts",
)
