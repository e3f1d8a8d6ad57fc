"""A Hugging Face config under Megatron's names, or the field that has no equivalent there."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

import attrs

from pgkit._core.families.architecture import Architecture
from pgkit._core.families.fields import Fields, family_fields, read_architecture
from pgkit._core.families.registry import FAMILIES

ACTIVATIONS = ("silu", "swish", "gelu", "gelu_pytorch_tanh", "gelu_new", "relu")
_NO_EQUIVALENT = "changes the model, and Megatron has no equivalent."
# Field, the values that change nothing, and the way out.
_REFUSED: tuple[tuple[str, tuple[object, ...], str], ...] = (
    ("quantization_config", ({},), "Use the unquantized model."),
    ("per_layer_config", ({}, []), "Use a model whose layers are alike."),
    ("is_causal", (True,), "Use a causal model."),
    ("configuration_files", ([],), "Pass the one of those files that you mean as the config."),
)
_TYPE_KEYS = {"type", "rope_type"}
# Megatron builds these three into its llama3 scaling.
_LLAMA3 = {"low_freq_factor": 1, "high_freq_factor": 4, "original_max_position_embeddings": 8192}
# Megatron's ways to compute something else from the same weights, and the values that leave each
# off. An export would lose them. Not every version of Megatron has them all.
_OFF: dict[str, tuple[object, ...]] = {
    "softmax_scale": (None,),
    "softmax_type": ("vanilla", "learnable"),  # the latter is refused for its weights
    "attn_logit_softcapping": (None,),
    "attention_output_gate": (False,),
    "multi_latent_attention": (False,),
    "experimental_attention_variant": (None,),
    "qk_l2_norm": (False,),
    "apply_residual_connection_post_layernorm": (False,),
    "glu_linear_offset": (0.0,),
    "activation_func_clamp_value": (None,),
    "activation_func_tanh_clamp_scale": (None,),
    "activation_func_tanh_clamp_scale_linear": (None,),
    "use_mup": (False,),
    "mup_embedding_mult": (1.0,),
    "mup_output_mult": (1.0,),
    "moe_router_group_topk": (None,),
    "moe_router_topk_scaling_factor": (None, 1.0),
    "moe_apply_probs_on_input": (False,),
    "moe_shortcut_connection": (False,),
    "moe_mlp_glu_interleave_size": (None,),
}


@attrs.frozen(eq=False)
class Settings:
    """What Megatron needs to compute what transformers does.

    Attributes:
        activation: One of `ACTIVATIONS`.
        model: Fields of `TransformerConfig` that the weights depend on.
        training: Fields of it that a user may set otherwise.
        yarn: What `GPTModel` reads from its config, though `TransformerConfig` has no such fields.
        gpt: Arguments of `GPTModel`, without the vocabulary.
        absent_biases: The linears to which Megatron's one switch gives a bias that they lack.
    """

    architecture: Architecture
    activation: str
    model: dict[str, object]
    training: dict[str, Any]
    yarn: dict[str, object]
    gpt: dict[str, Any]
    absent_biases: tuple[str, ...]

    def departures(self, fields: Mapping[str, Any]) -> Iterator[tuple[str, object]]:
        """Each of Megatron's `fields` that adds what no family does, and its value when off."""
        shape = self.architecture
        for name, off in _OFF.items():
            if fields.get(name, off[0]) not in off and (shape.experts or "moe_" not in name):
                yield name, off[0]
        skipped = fields.get("no_rope_freq")
        if any(skipped) if isinstance(skipped, list) else skipped:
            yield "no_rope_freq", None
        # It also weighs the chosen experts in its own way.
        if shape.experts and "sinkhorn" in fields.get("moe_router_load_balancing_type", ""):
            yield "moe_router_load_balancing_type", "aux_loss"
        # The fused kernel is the tanh approximation.
        if self.activation == "gelu" and fields.get("bias_activation_fusion"):
            yield "bias_activation_fusion", False


def read_settings(config: object) -> Settings:
    """Raises `ConfigError`, naming the field, if one cannot be carried over."""
    fields, shape = family_fields(config), read_architecture(config)
    _refuse_what_cannot_be_carried(fields, shape)
    model = {
        "num_layers": shape.layers,
        "hidden_size": shape.hidden,
        "num_attention_heads": shape.heads,
        "num_query_groups": shape.kv_heads,
        "kv_channels": shape.head_size,
        "ffn_hidden_size": shape.ffn,
        "gated_linear_unit": True,
        "normalization": "RMSNorm",
        "layernorm_epsilon": fields.number("rms_norm_eps", zero=True),
        "layernorm_zero_centered_gamma": False,
        "rotary_interleaved": False,
        "add_bias_linear": shape.proj_bias or shape.mlp_bias,
        "add_qkv_bias": shape.qkv_bias,
        "qk_layernorm": shape.qk_norm,
        "num_moe_experts": shape.experts or None,
        **_window(fields, shape.layers),
    }
    training = {
        "hidden_dropout": 0.0,
        "attention_dropout": fields.number("attention_dropout", 0, zero=True),
        "init_method_std": fields.number("initializer_range", 0.02, zero=True),
    }
    if shape.experts:
        model |= _routing(fields, shape)
        training |= _router_training(fields, shape)
    rotary, yarn = _rotary(fields)
    if yarn:
        model["apply_rope_fusion"] = False  # on packed sequences it drops YaRN's attention scale
    gpt = {
        "max_sequence_length": fields.count("max_position_embeddings"),
        "share_embeddings_and_output_weights": shape.tied,
        **rotary,
    }
    rows = FAMILIES[shape.family].layer(shape, sparse=False)
    absent = tuple(row.key.split(".")[-2] for row in rows if row.absent)
    return Settings(shape, fields.get("hidden_act"), model, training, yarn, gpt, absent)


def _refuse_what_cannot_be_carried(fields: Fields, shape: Architecture) -> None:
    for name, harmless, way_out in _REFUSED:
        if fields.get(name) not in (None, *harmless):
            raise fields.refuse(name, f"{_NO_EQUIVALENT} {way_out}")
    if fields.get("hidden_act") not in ACTIVATIONS:
        raise fields.refuse("hidden_act", f"is not supported. Give {', '.join(ACTIVATIONS)}.")
    if shape.experts and shape.proj_bias:
        raise fields.refuse(
            "attention_bias",
            f"{_NO_EQUIVALENT} It would give the router and the experts biases too. "
            "Use a model without it.",
        )
    if fields.number("router_jitter_noise", 0, zero=True):
        raise fields.refuse(
            "router_jitter_noise",
            f"{_NO_EQUIVALENT} Its moe_input_jitter_eps leaves the experts' input alone. "
            "Set it to 0, which changes only training.",
        )


def _window(fields: Fields, layers: int) -> dict[str, object]:
    rule = FAMILIES[fields.get("model_type")].window
    on = rule != "none" and fields.flag("use_sliding_window")
    on = on and fields.get("sliding_window") is not None
    first = fields.count("max_window_layers", zero=True) if on and rule == "by_layer" else 0
    slides = [on and layer >= first for layer in range(layers)]
    if kinds := fields.items("layer_types"):
        listed = [kind == "sliding_attention" for kind in kinds]
        known = all(kind in ("full_attention", "sliding_attention") for kind in kinds)
        free = on and rule == "by_layer" and len(kinds) == layers
        if not (known and (free or listed == slides)):
            raise fields.refuse(
                "layer_types",
                f"does not fit a {fields.get('model_type')} model with {layers} layers and "
                f"{'a' if on else 'no'} sliding window. Leave it out.",
            )
        slides = listed
    if not any(slides):
        return {"window_size": None}
    return {
        # transformers counts the token itself, and Megatron only those before it.
        "window_size": (fields.count("sliding_window") - 1, 0),
        "window_attn_skip_freq": None if all(slides) else list(map(int, slides)),
    }


def _routing(fields: Fields, shape: Architecture) -> dict[str, object]:
    pattern = [int(layer in shape.moe_layers) for layer in range(shape.layers)]
    return {
        "moe_ffn_hidden_size": shape.expert_ffn,
        "moe_layer_freq": 1 if all(pattern) else pattern,
        "moe_router_topk": shape.experts_per_token,
        "moe_router_score_function": "softmax",
        # A softmax over the chosen experts is a softmax over all of them, normalised again.
        "moe_router_pre_softmax": not fields.flag("norm_topk_prob"),
    }


def _router_training(fields: Fields, shape: Architecture) -> dict[str, Any]:
    weight = fields.number("router_aux_loss_coef", 0, zero=True)
    # transformers takes a mean over layers of a sum over a token's choices; Megatron the reverse.
    weight *= shape.experts_per_token / len(shape.moe_layers)
    return {
        "moe_aux_loss_coeff": weight if fields.flag("output_router_logits") else 0.0,
        "moe_token_dispatcher_type": "alltoall",
        "moe_router_dtype": "fp32",
    }


def _rotary(fields: Fields) -> tuple[dict[str, Any], dict[str, object]]:
    name = "rope_scaling" if fields.get("rope_scaling") else "rope_parameters"
    given = fields.get(name) or {}
    if not isinstance(given, dict) or any(isinstance(value, dict) for value in given.values()):
        raise fields.refuse(name, "is not one set of rotary settings. Give one for all layers.")
    if name == "rope_scaling" and len({str(given[key]) for key in _TYPE_KEYS & given.keys()}) > 1:
        raise Fields(given, f"{name}.").refuse(
            "type",
            f"and rope_type={given['rope_type']!r} differ, and versions of transformers disagree "
            "on which counts. Keep one of them.",
        )
    context = "original_max_position_embeddings"
    inherited = {key: fields.get(key) for key in ("rope_theta", "partial_rotary_factor")}
    inherited |= {
        context: fields.get("max_position_embeddings"),
        "rope_type": given.get("type", "default"),
    }
    overriding = {context: fields.get(context)} if fields.get(context) else {}
    rope = Fields(inherited | given | overriding, prefix=f"{name}.")
    if rope.number("partial_rotary_factor", 1) != 1:
        raise rope.refuse("partial_rotary_factor", "is not part of this family. Leave it out.")

    gpt = {"position_embedding_type": "rope", "rotary_base": rope.number("rope_theta")}
    # rope_scaling hides all of rope_parameters, which is where transformers 5 keeps the base.
    if isinstance(newer := fields.get("rope_parameters"), dict):
        hidden = Fields(newer, prefix="rope_parameters.")
        if hidden.number("rope_theta", rope.number("rope_theta")) != gpt["rotary_base"]:
            raise hidden.refuse(
                "rope_theta",
                f"is hidden by rope_scaling, which makes it {gpt['rotary_base']:g}. "
                "Move the scaling into rope_parameters.",
            )
    match rope.get("rope_type"):
        case "default":
            return gpt, {}
        case "linear":
            return gpt | {"seq_len_interpolation_factor": rope.number("factor")}, {}
        case "llama3":
            for key, built_in in _LLAMA3.items():
                if rope.number(key) != built_in:
                    raise rope.refuse(key, f"{_NO_EQUIVALENT} It takes only {built_in}.")
            return gpt | {"rope_scaling": True, "rope_scaling_factor": rope.number("factor")}, {}
        case "yarn":
            longest = fields.count("max_position_embeddings")
            return gpt | {"position_embedding_type": "yarn"}, _yarn(rope, longest)
    raise rope.refuse("rope_type", f"{_NO_EQUIVALENT} It takes default, linear, llama3 and yarn.")


def _yarn(rope: Fields, longest: int) -> dict[str, object]:
    original = rope.count("original_max_position_embeddings")
    factor = rope.number("factor", longest / original)
    # Megatron scales attention by (1 + 0.1 * mscale * ln factor) / (the same of mscale_all_dim).
    scales = rope.number("mscale", 0, zero=True), rope.number("mscale_all_dim", 0, zero=True)
    if not all(scales):
        scales = 1.0, 0.0
    if rope.get("attention_factor") is not None:
        excess = rope.number("attention_factor") - 1
        if excess and factor <= 1:
            raise rope.refuse("attention_factor", f"{_NO_EQUIVALENT} Give a factor above 1.")
        scales = excess and excess / (0.1 * math.log(factor)), 0.0
    return {
        "yarn_rotary_scaling_factor": factor,
        "yarn_original_max_position_embeddings": original,
        "yarn_beta_fast": rope.number("beta_fast", 0, zero=True) or 32.0,
        "yarn_beta_slow": rope.number("beta_slow", 0, zero=True) or 1.0,
        "yarn_mscale": scales[0],
        "yarn_mscale_all_dim": scales[1],
        "yarn_correction_range_round_to_int": rope.flag("truncate", "truncate" not in rope.values),
    }
