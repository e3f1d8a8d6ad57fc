"""What describes a model family. Each has its own module or folder, listed in registry.py."""

from collections.abc import Callable, Iterable, Mapping
from typing import Literal

import attrs

from pgkit.arguments import Json
from pgkit.families.architecture import Architecture, LayerKind
from pgkit.families.table import WeightRow, attention_rows, layer_rows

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
    "n_shared_experts": 0,
    "shared_expert_intermediate_size": 0,
    "moe_shared_expert_intermediate_size": 0,
    "hybrid_layer_pattern": None,
    "decoder_sparse_step": 1,
    "first_k_dense_replace": 0,
    "mlp_only_layers": None,
    "scoring_func": "softmax",
    "norm_topk_prob": True,
    "router_jitter_noise": 0.0,
    "router_aux_loss_coef": 0.0,
}
_COMMON = {
    "head_dim": None,
    "num_key_value_heads": None,
    "max_position_embeddings": 2048,
    "hidden_act": "silu",
    "rms_norm_eps": 1e-6,
    "initializer_range": 0.02,
    "attention_dropout": 0.0,
    "tie_word_embeddings": False,
    "rope_theta": 1e4,
}
ROUTER = {"output_router_logits": False, "router_aux_loss_coef": 0.001}


def _with_common(defaults: Mapping[str, object]) -> Json:
    return {**_COMMON, **defaults}


@attrs.frozen(eq=False)
class Family:
    """One `model_type`, described by how it differs from Llama.

    ```python
    Family("my_llama", "MyLlamaForCausalLM", {"rope_theta": 5e5}, fixed={"qk_norm": True})
    ```

    Attributes:
        model_type: As in its config.json.
        model_class: Its causal language model in transformers.
        defaults: The optional fields that it reads, with their defaults. Llama's are added.
        fixed: What it always does, under the field that lets other families choose.
        only: Fields that are refused unless they have this value.
        prepare: Takes its config, and returns it under the names that Llama's has.
        window: Which layers `sliding_window` applies to: `"none"`, `"all"`, or a function of the
            config and a layer's number. `layer_types` then takes the function's place.
        sizes: Further fields that decide shapes, for `Architecture.size`.
        weights: Takes the `Architecture` and a layer's usual `WeightRow`s, and gives its own.
        settings: Takes the config and the `Architecture`, and gives further fields of Megatron's
            `TransformerConfig`.
        layers: Puts in modules of its own, or is that function's `"module:name"`. It takes a
            chunk's `TransformerBlockSubmodules`, the `TransformerConfig`, the number of the chunk's
            first layer, from 0, and the `layer_options`. It changes the specs in place.
        layer_options: Takes the config and the `Architecture`, and gives keyword arguments for
            `layers`; or `None` if this model needs only Megatron's own modules.
        layers_take_engine: Whether `layers` can also change Transformer Engine's specs.
        linear_attention: Gives the `WeightRow`s that replace those of attention and of its input
            norm, in the layers that `layer_types` or `full_attention_interval` makes linear.
        linear_heads: Those of `sizes` that count the heads of such a layer. TP must divide them.
        own_rotary: The values of `rope_type` that its layers apply themselves.
        experts_field: The name under which transformers 4 reads the number of experts.
        prediction_names: Where files hold multi-token prediction, by Megatron's name for each part.
        predicts_hidden_first: Whether `eh_proj` in its files takes the hidden state before the
            embedding. Megatron's takes it after.
        prefixes: For a start of Llama's weight names, those that its files have, the usual first.
    """

    model_type: str
    model_class: str
    defaults: Mapping[str, object] = attrs.field(factory=dict, converter=_with_common)
    fixed: Mapping[str, object] = attrs.field(factory=dict, kw_only=True)
    only: Mapping[str, object] = attrs.field(factory=dict, kw_only=True)
    prepare: Callable[[Json], Json] = attrs.field(default=dict, kw_only=True)
    window: Literal["none", "all"] | Callable[[Json, int], bool] = attrs.field(
        default="none", kw_only=True
    )
    sizes: tuple[str, ...] = attrs.field(default=(), kw_only=True)
    weights: Callable[[Architecture, list[WeightRow]], Iterable[WeightRow]] = attrs.field(
        default=lambda model, rows: rows, kw_only=True
    )
    settings: Callable[[Json, Architecture], Mapping[str, object]] = attrs.field(
        default=lambda config, model: {}, kw_only=True
    )
    layers: Callable[..., None] | str | None = attrs.field(default=None, kw_only=True)
    layer_options: Callable[[Json, Architecture], Json | None] = attrs.field(
        default=lambda config, model: {}, kw_only=True
    )
    layers_take_engine: bool = attrs.field(default=False, kw_only=True)
    linear_attention: Callable[[Architecture], Iterable[WeightRow]] | None = attrs.field(
        default=None, kw_only=True
    )
    linear_heads: tuple[str, ...] = attrs.field(default=(), kw_only=True)
    own_rotary: tuple[str, ...] = attrs.field(default=(), kw_only=True)
    experts_field: str | None = attrs.field(default=None, kw_only=True)
    prediction_names: Mapping[str, str] = attrs.field(factory=dict, kw_only=True)
    predicts_hidden_first: bool = attrs.field(default=False, kw_only=True)
    prefixes: Mapping[str, tuple[str, ...]] = attrs.field(factory=dict, kw_only=True)


def rows_of_layer(family: Family, model: Architecture, kind: LayerKind) -> list[WeightRow]:
    linear = family.linear_attention if kind.linear else None
    attention = linear(model) if linear else attention_rows(model)
    rows = layer_rows(model, attention, kind.sparse)
    if model.pattern:
        rows = [row for row in rows if row.key.startswith("mlp.") == (kind.mlp_only or kind.sparse)]
    return list(family.weights(model, rows))
