"""A Hugging Face config under Megatron's names, or the field that has no equivalent there."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import attrs

from pgkit.arguments import Json, number_spelled, truth_spelled
from pgkit.families import refused
from pgkit.families.architecture import Architecture, LayerKind, kinds_of_layers, one_of
from pgkit.families.family import Family, rows_of_layer
from pgkit.families.fields import config_dict, family_fields, read_architecture
from pgkit.families.reads import NO_EQUIVALENT, Fields
from pgkit.families.registry import FAMILIES
from pgkit.families.rotary import read_rotary, refuse_lost_base
from pgkit.layout.ranks import divisors
from pgkit.refusals import Refusal, SettingsView, refuse, refused_in

_SWITCHES = refused.IN_A_CONVERSION + refused.IN_AN_EXPORT


@attrs.frozen(eq=False)
class OwnLayers:
    """What a model needs beyond Megatron's own layers. It is false if that is nothing.

    Attributes:
        adapt: The family's `layers`, if this model needs them.
        options: The keyword arguments of `adapt`.
        needs_torch: Whether `adapt` takes only torch's layers, and not Transformer Engine's.
        own_rotary: Whether they apply the rotary embedding themselves.
        router_normalizes: Whether a sigmoid router's weights add up to 1. It is set only where
            Megatron would weigh the experts, or choose their groups, in another way.
    """

    adapt: Callable[..., None] | str | None = None
    options: Json = attrs.Factory(dict)
    needs_torch: bool = False
    own_rotary: bool = False
    router_normalizes: bool | None = None

    def __bool__(self) -> bool:
        return self.adapt is not None or self.router_normalizes is not None

    @property
    def short_context(self) -> int | None:
        """If a longer sequence than this turns all of its tokens by other angles."""
        return getattr(self.options.get("long_rope"), "context", None)

    def by_name(self) -> Json:
        return {"layers": self.adapt, "router_normalizes": self.router_normalizes} | self.options


@attrs.frozen(eq=False)
class Settings:
    """What Megatron needs to compute what transformers does.

    Attributes:
        activation: The config's `hidden_act`.
        model: Fields of `TransformerConfig` that the weights depend on.
        training: Fields of it that a user may set otherwise.
        yarn: What `GPTModel` reads from its config, though `TransformerConfig` has no such fields.
        gpt: Arguments of `GPTModel`, without the vocabulary.
        absent_biases: The linears to which Megatron's one switch gives a bias that they lack.
        float32: How the names end of the parameters that stay in fp32.
    """

    architecture: Architecture
    activation: str
    model: dict[str, object]
    training: dict[str, Any]
    yarn: dict[str, object]
    gpt: dict[str, Any]
    absent_biases: tuple[str, ...]
    own_layers: OwnLayers
    float32: tuple[str, ...]

    def switches(self) -> dict[str, object]:
        """Those of Megatron's ways to compute something else that the family takes."""
        names = (name for row in _SWITCHES for name in row.names.split())
        return {name: self.model[name] for name in names if name in self.model}

    def departures(
        self, fields: Mapping[str, Any], table: Iterable[Refusal] = _SWITCHES
    ) -> Iterator[tuple[str, object]]:
        """Each of Megatron's `fields` that adds what the family lacks, and its value when off."""
        view = SettingsView(fields, shape=self.architecture, hidden_act=self.activation)
        for name, row in refused_in(table, view):
            if row.allowed and name in fields and name not in self.model:
                yield name, row.allowed[0]


def read_settings(config: object) -> Settings:
    """Raises `ConfigError`, naming the field, if one cannot be carried over."""
    fields, shape = family_fields(config), read_architecture(config)
    family = FAMILIES[shape.family]
    _refuse_other_values(Fields(config_dict(config)), family)
    refuse(refused.IN_THE_CONFIG, SettingsView(fields.values, shape=shape))
    refuse_lost_base(config_dict(config))
    model: Json = {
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
        **_window(fields, family, shape.layers),
    }
    training = {
        "hidden_dropout": 0.0,
        "attention_dropout": fields.number("attention_dropout", 0, zero=True),
        "init_method_std": fields.number("initializer_range", 0.02, zero=True),
    }
    if shape.experts:
        model |= _routing(fields, shape)
        training |= _router_training(fields, shape)
    model |= family.settings(dict(fields.values), shape)
    rotary = read_rotary(fields, family)
    yarn, embedding = rotary.yarn, rotary.gpt
    if model.get("multi_latent_attention"):
        model |= rotary.latent_fields()
        yarn, embedding = {}, {"position_embedding_type": "rope"}
    if shape.pattern:  # Mamba tells the positions apart
        yarn, embedding = {}, {"position_embedding_type": "none"}
    if yarn:
        model["apply_rope_fusion"] = False  # on packed sequences it drops YaRN's attention scale
    options = family.layer_options(dict(fields.values), shape)
    own_layers = OwnLayers(
        adapt=None if options is None else family.layers,
        options=options or {},
        needs_torch=bool(family.layers) and options is not None and not family.layers_take_engine,
        own_rotary=rotary.given.get("rope_type") in family.own_rotary,
        router_normalizes=model.pop("router_normalizes", None),
    )
    gpt = {
        "max_sequence_length": fields.count("max_position_embeddings"),
        "share_embeddings_and_output_weights": shape.tied,
        **embedding,
    }
    rows = rows_of_layer(family, shape, LayerKind())
    absent = tuple(row.key.split(".")[-2] for row in rows if row.absent)
    rows = [row for kind in {*kinds_of_layers(shape)} for row in rows_of_layer(family, shape, kind)]
    float32 = tuple(sorted({row.key for row in rows if row.float32}))
    activation = fields.get("hidden_act")
    return Settings(shape, activation, model, training, yarn, gpt, absent, own_layers, float32)


def _refuse_other_values(given: Fields, family: Family) -> None:
    for name, only in family.only.items():
        value = given.get(name)
        spelled = truth_spelled(value) if isinstance(only, bool) else number_spelled(value)
        said = value is not None or (only is True and name in given.values)  # null is false there
        if said and value != only and (only is None or spelled != only):
            raise given.refuse(name, f"{NO_EQUIVALENT} It takes only {only}.")


def _window(fields: Fields, family: Family, layers: int) -> dict[str, object]:
    rule, config = family.window, dict(fields.values)
    if family.linear_attention:  # its layer_types tell of linear attention
        return {"window_size": None}
    on = rule != "none" and fields.flag("use_sliding_window")
    on = on and fields.get("sliding_window") is not None
    slides = [on and (not callable(rule) or rule(config, layer)) for layer in range(layers)]
    if kinds := fields.items("layer_types"):
        listed = [kind == "sliding_attention" for kind in kinds]
        known = all(kind in ("full_attention", "sliding_attention") for kind in kinds)
        free = on and callable(rule) and len(kinds) == layers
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


def _routing(fields: Fields, shape: Architecture) -> Json:
    pattern = [int(layer in shape.moe_layers) for layer in range(shape.layers)]
    routing = {
        "moe_ffn_hidden_size": shape.expert_ffn,
        "moe_layer_freq": 1 if all(pattern) else pattern,
        "moe_router_topk": shape.experts_per_token,
        "moe_router_score_function": "softmax",
        # A softmax over the chosen experts is a softmax over all of them, normalised again.
        "moe_router_pre_softmax": not fields.flag("norm_topk_prob"),
    }
    if shape.shared_ffn:
        routing["moe_shared_expert_intermediate_size"] = shape.shared_ffn
        routing["moe_shared_expert_gate"] = shape.shared_gate
    return routing | (_sigmoid_routing(fields, shape) if shape.expert_bias else {})


def _sigmoid_routing(fields: Fields, shape: Architecture) -> Json:
    groups, topk = fields.count("n_group", 1), shape.experts_per_token
    chosen, normalizes = fields.count("topk_group", 1, most=groups), fields.flag("norm_topk_prob")
    grouped = chosen < groups
    if shape.experts % groups or (grouped and shape.experts // groups < max(2, topk / chosen)):
        fits = one_of(divisors(shape.experts)[:-1] or [1])
        raise fields.refuse("n_group", f"does not fit {shape.experts} experts. Give {fits}.")
    # Megatron scores a group by its best topk // chosen, and normalises unless topk is 1.
    alike = normalizes == (topk > 1) and (not grouped or topk // chosen == 2)
    return {
        "moe_router_score_function": "sigmoid",
        "moe_router_pre_softmax": False,
        "moe_router_enable_expert_bias": True,
        "moe_router_num_groups": groups if grouped else None,
        "moe_router_group_topk": chosen if grouped else None,
        "moe_router_topk_scaling_factor": fields.number("routed_scaling_factor", 1),
        "router_normalizes": None if alike else normalizes,
    }


def _router_training(fields: Fields, shape: Architecture) -> dict[str, Any]:
    weight = fields.number("router_aux_loss_coef", 0, zero=True)
    # transformers takes a mean over layers of a sum over a token's choices; Megatron the reverse.
    weight *= shape.experts_per_token / len(shape.moe_layers)
    return {
        "moe_aux_loss_coeff": weight if fields.flag("output_router_logits") else 0.0,
        "moe_token_dispatcher_type": "alltoall",
        "moe_router_dtype": "fp32",
    } | ({"moe_router_bias_update_rate": 0.0} if shape.expert_bias else {})
