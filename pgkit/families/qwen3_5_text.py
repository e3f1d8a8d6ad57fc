"""Qwen3.5: a gated delta net in most layers, gated attention in the rest, zero-centred norms."""

from collections.abc import Iterator

import attrs

from pgkit.arguments import Json
from pgkit.families.architecture import Architecture
from pgkit.families.family import Family
from pgkit.families.reads import Fields
from pgkit.families.table import Part, WeightRow

_SIZES = {"linear_num_key_heads": 16, "linear_key_head_dim": 128, "linear_conv_kernel_dim": 4}
_SIZES |= {"linear_num_value_heads": 32, "linear_value_head_dim": 128}


def _weights(model: Architecture, rows: list[WeightRow]) -> Iterator[WeightRow]:
    """`q_proj` has each head's gate after its query. Megatron has a group's after its queries."""
    size = model.head_size

    def with_gates(part: Part) -> list[Part]:
        if "q_proj" not in part.name:
            return [part]
        heads = range(part.start, part.start + part.length, size)
        return [Part(part.name, size, 2 * head + gate) for gate in (0, size) for head in heads]

    for row in rows:
        yield attrs.evolve(row, parts=[each for part in row.parts for each in with_gates(part)])


def _settings(config: Json, model: Architecture) -> Json:
    fields = Fields(config)
    sizes = {name: fields.count(name) for name in _SIZES}
    if sizes["linear_num_value_heads"] % sizes["linear_num_key_heads"]:
        raise fields.refuse("linear_num_key_heads", "does not divide linear_num_value_heads.")
    linear = [int(layer in model.linear_layers) for layer in range(model.layers)]
    return sizes | {
        "attention_output_gate": True,
        "linear_attention_freq": linear if any(linear) else None,
        "zero_centered_norms": True,
        "delta_net": any(linear),
    }


FAMILY = Family(
    "qwen3_5_text",
    "Qwen3_5ForCausalLM",
    {**_SIZES, "num_key_value_heads": 4, "head_dim": 256, "attention_bias": False}
    | {"max_position_embeddings": 32768, "partial_rotary_factor": 0.25}
    | {"full_attention_interval": 4},
    fixed={"qk_norm": True},
    only={"hidden_act": "silu", "attn_output_gate": True},
    sizes=tuple(_SIZES),
    weights=_weights,
    settings=_settings,
    prediction_names={"transformer_layer": "mtp.layers.{number}", "eh_proj": "mtp.fc"}
    | {"enorm": "mtp.pre_fc_norm_embedding", "hnorm": "mtp.pre_fc_norm_hidden"}
    | {"final_layernorm": "mtp.norm"},
)
