"""Gemma 3: four zero-centred norms in a layer, and windows with a rotary base of their own."""

from collections.abc import Iterator

from pgkit.arguments import Json
from pgkit.families.architecture import Architecture
from pgkit.families.family import Family
from pgkit.families.reads import NO_EQUIVALENT, Fields
from pgkit.families.rotary import rope_fields
from pgkit.families.table import WeightRow

_POST_NORMS = {"attention": "post_attention_layernorm", "mlp": "post_feedforward_layernorm"}


def _prepare(config: Json) -> Json:
    """transformers 5 keeps rotary settings for each kind of layer."""
    config = config | {"hidden_act": config["hidden_activation"]}
    by_kind = config.get("rope_parameters")
    if not isinstance(by_kind, dict) or not any(isinstance(v, dict) for v in by_kind.values()):
        return config
    full, local = (by_kind.get(f"{kind}_attention") or {} for kind in ("full", "sliding"))
    for name in (name for name in ("rope_type", "type") if local.get(name, "default") != "default"):
        raise Fields(local, "rope_parameters.sliding_attention.").refuse(name, NO_EQUIVALENT)
    return config | {
        "rope_parameters": full,
        "rope_theta": full.get("rope_theta", config["rope_theta"]),
        "rope_local_base_freq": local.get("rope_theta", config["rope_local_base_freq"]),
    }


def _slides(config: Json, layer: int) -> bool:
    return (layer + 1) % Fields(config).count("sliding_window_pattern") > 0


def _weights(model: Architecture, rows: list[WeightRow]) -> Iterator[WeightRow]:
    yield from (row.renamed({"post_attention": "pre_feedforward"}) for row in rows)
    for after, name in _POST_NORMS.items():
        yield WeightRow(f"post_{after}_layernorm.weight", {f"{name}.weight": model.hidden})


def _settings(config: Json, model: Architecture) -> Json:
    return {"softmax_scale": Fields(config).number("query_pre_attn_scalar") ** -0.5}


def _layer_options(config: Json, model: Architecture) -> Json:
    fields = Fields(config)
    if (rope := rope_fields(fields)).get("rope_type") == "yarn":
        raise rope.refuse("rope_type", f"{NO_EQUIVALENT} It would scale every layer.")
    return {"window_rotary_base": fields.number("rope_local_base_freq")}


FAMILY = Family(
    "gemma3_text",
    "Gemma3ForCausalLM",
    # The multimodal models' configs leave out every size that is the default.
    {"vocab_size": 262208, "hidden_size": 2304, "intermediate_size": 9216, "num_hidden_layers": 26}
    | {"num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 256}
    | {"max_position_embeddings": 131072, "rope_theta": 1e6, "rope_local_base_freq": 1e4}
    | {"hidden_activation": "gelu_pytorch_tanh", "query_pre_attn_scalar": 256}
    | {"tie_word_embeddings": True, "attention_bias": False, "pad_token_id": 0}
    | {"sliding_window": 4096, "sliding_window_pattern": 6},
    fixed={"qk_norm": True},
    only={"final_logit_softcapping": None, "attn_logit_softcapping": None}
    | {"use_bidirectional_attention": False},
    prepare=_prepare,
    window=_slides,
    weights=_weights,
    settings=_settings,
    layers=f"{__name__}.layers:adapt",
    layer_options=_layer_options,
)
