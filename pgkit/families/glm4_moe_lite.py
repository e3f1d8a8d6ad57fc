"""GLM-4.7-Flash: DeepSeek-V3, with a list that says which layers have experts."""

import attrs

from pgkit.arguments import Json
from pgkit.families.architecture import Architecture
from pgkit.families.deepseek_v3 import FAMILY as _DEEPSEEK
from pgkit.families.limits import MAX_LAYERS
from pgkit.families.reads import Fields


def _prepare(config: Json) -> Json:
    fields = Fields(config)
    rotary = fields.count("qk_rope_head_dim")
    if fields.count("head_dim", rotary) != rotary:  # to transformers they are one field
        raise fields.refuse("head_dim", f"and qk_rope_head_dim={rotary} differ. Leave it out.")
    dense = {"mlp_only_layers": _dense_layers(fields), "first_k_dense_replace": 0}
    return _DEEPSEEK.prepare(config) | dense


def _dense_layers(fields: Fields) -> list[int]:
    layers = fields.count("num_hidden_layers", most=MAX_LAYERS)
    wanted = f"{layers} of dense and sparse"
    if fields.get("mlp_layer_types") is None:
        if fields.count("first_k_dense_replace", 1, zero=True) != 1:
            raise fields.refuse(
                "first_k_dense_replace",
                f"is not read by transformers, which takes 1. Give {wanted} as mlp_layer_types.",
            )
        return [0]
    kinds = fields.items("mlp_layer_types")
    if len(kinds) != layers or any(kind not in ("dense", "sparse") for kind in kinds):
        raise fields.refuse("mlp_layer_types", f"is not valid. Give {wanted}.")
    return [number for number, kind in enumerate(kinds) if kind == "dense"]


def _settings(config: Json, model: Architecture) -> Json:
    if len(config["mlp_only_layers"]) < model.layers:  # transformers builds both, even if empty
        Fields(config).count("num_local_experts")
        Fields(config).count("n_shared_experts")
    return dict(_DEEPSEEK.settings(config, model))


FAMILY = attrs.evolve(
    _DEEPSEEK,
    model_type="glm4_moe_lite",
    model_class="Glm4MoeLiteForCausalLM",
    defaults={**_DEEPSEEK.defaults, "max_position_embeddings": 202752, "rms_norm_eps": 1e-5}
    | {"q_lora_rank": 768, "qk_nope_head_dim": 192, "v_head_dim": 256}
    | {"num_local_experts": 64, "num_experts_per_tok": 4, "moe_intermediate_size": 1536}
    | {"n_group": 1, "topk_group": 1, "routed_scaling_factor": 1.8}
    | {"mlp_layer_types": None, "mlp_only_layers": None, "first_k_dense_replace": 1},
    prepare=_prepare,
    settings=_settings,
)
