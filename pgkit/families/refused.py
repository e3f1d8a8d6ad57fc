"""The fields of a Hugging Face config that Megatron cannot follow, and the reverse."""

from pgkit.arguments import as_positive
from pgkit.families.reads import NO_EQUIVALENT
from pgkit.refusals import Refusal, SettingsView

_ACTIVATIONS = ("silu", "swish", "gelu", "gelu_pytorch_tanh", "gelu_new", "quick_gelu", "relu")
_CONTRADICTS = "contradicts the model. Leave it out"
_ANOTHER_MODEL = "would make the export another model. Build the model without it"


def _is_unreadable(settings: SettingsView) -> bool:
    given = settings.quantization_config
    return not (isinstance(given, dict) and given.get("quant_method") in ("fp8", "mxfp4"))


def _skips_rotary(settings: SettingsView) -> object:
    skipped = settings.no_rope_freq
    return any(skipped) if isinstance(skipped, list) else skipped


def _has_experts(settings: SettingsView) -> object:
    return settings.shape.experts


# In every table, `shape` is the model's `Architecture`.
IN_THE_CONFIG = (
    Refusal(
        "per_layer_config",
        f"{NO_EQUIVALENT} Use a model whose layers are alike",
        allowed=(None, {}, []),
    ),
    Refusal("is_causal", f"{NO_EQUIVALENT} Use a causal model", allowed=(None, True)),
    Refusal(
        "configuration_files",
        f"{NO_EQUIVALENT} Pass the one of those files that you mean as the config",
        allowed=(None, []),
    ),
    Refusal(
        "quantization_config",
        "is neither block-scaled FP8 nor MXFP4, which pgkit reads. Use the unquantized model",
        _is_unreadable,
    ),
    Refusal(
        "hidden_act",
        f"is not supported. Give {', '.join(_ACTIVATIONS)}",
        lambda s: not (s.shape.pattern and s.hidden_act == "relu2"),
        allowed=_ACTIVATIONS,
    ),
    Refusal(
        "attention_bias",
        f"{NO_EQUIVALENT} It would give the router and the experts biases too. Use a model "
        "without it",
        lambda s: s.shape.proj_bias and s.shape.experts and not s.shape.mlp_bias,
    ),
    Refusal(
        "attention_bias",
        f"{NO_EQUIVALENT} Use a model without it, or without linear attention",
        lambda s: s.shape.proj_bias and s.shape.linear_layers,
    ),
    Refusal(
        "router_jitter_noise",
        f"{NO_EQUIVALENT} Its moe_input_jitter_eps leaves the experts' input alone. Set it to 0, "
        "which changes only training",
        lambda s: as_positive("router_jitter_noise", s.router_jitter_noise, zero=True),
        allowed=(None,),
    ),
)

# The next two have Megatron's ways to compute something else from the same weights, which not every
# version has. They apply where the family does not set the field. The first allowed value is "off".
IN_A_CONVERSION = (
    Refusal("softmax_scale activation_func_clamp_value", _CONTRADICTS, allowed=(None,)),
    Refusal("qk_l2_norm apply_residual_connection_post_layernorm", _CONTRADICTS, allowed=(False,)),
    Refusal("glu_linear_offset", _CONTRADICTS, allowed=(0.0,)),
    Refusal("no_rope_freq", _CONTRADICTS, _skips_rotary, (None,)),
    Refusal("moe_router_group_topk", _CONTRADICTS, _has_experts, (None,)),
    Refusal("moe_router_topk_scaling_factor", _CONTRADICTS, _has_experts, (None, 1.0)),
    Refusal(
        "bias_activation_fusion",
        _CONTRADICTS,  # the fused kernel is the tanh approximation
        lambda s: s.bias_activation_fusion and s.hidden_act == "gelu",
        (False,),
    ),
)

# These are the user's choice in training.
IN_AN_EXPORT = (
    Refusal(
        "attn_logit_softcapping experimental_attention_variant activation_func_tanh_clamp_scale "
        "activation_func_tanh_clamp_scale_linear",
        _ANOTHER_MODEL,
        allowed=(None,),
    ),
    # The second is refused for its weights.
    Refusal("softmax_type", _ANOTHER_MODEL, allowed=("vanilla", "learnable")),
    Refusal(
        "attention_output_gate multi_latent_attention use_mup", _ANOTHER_MODEL, allowed=(False,)
    ),
    Refusal("mup_embedding_mult mup_output_mult", _ANOTHER_MODEL, allowed=(1.0,)),
    Refusal(
        "moe_apply_probs_on_input moe_shortcut_connection", _ANOTHER_MODEL, _has_experts, (False,)
    ),
    Refusal("moe_mlp_glu_interleave_size", _ANOTHER_MODEL, _has_experts, (None,)),
    Refusal(
        "moe_router_load_balancing_type",
        f"has sinkhorn, which weighs the chosen experts in its own way. That {_ANOTHER_MODEL}",
        lambda s: s.shape.experts and "sinkhorn" in (s.moe_router_load_balancing_type or ""),
        ("aux_loss",),
    ),
)
