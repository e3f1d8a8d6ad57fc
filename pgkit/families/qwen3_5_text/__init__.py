"""Qwen3.5: a gated delta net in most layers, gated attention in the rest, zero-centred norms."""

from collections.abc import Iterator

import attrs

from pgkit.arguments import Json
from pgkit.families.architecture import Architecture
from pgkit.families.family import Family
from pgkit.families.reads import Fields
from pgkit.families.table import Part, WeightRow

DELTA_INPUTS = "self_attention.in_proj"
_SIZES = {"linear_num_key_heads": 16, "linear_key_head_dim": 128, "linear_conv_kernel_dim": 4}
_SIZES |= {"linear_num_value_heads": 32, "linear_value_head_dim": 128}


def _delta_net(model: Architecture) -> Iterator[WeightRow]:
    yield WeightRow(f"{DELTA_INPUTS}.layer_norm_weight", {"input_layernorm.weight": model.hidden})
    heads, size = model.size("linear_num_value_heads"), model.size("linear_value_head_dim")
    keys = model.size("linear_num_key_heads") * model.size("linear_key_head_dim")
    values, inputs = heads * size, (model.hidden,)
    mixed = {"query": (keys, 0), "key": (keys, keys), "value": (values, 2 * keys)}
    for section, rows in mixed.items():
        projected = [("linear_attn.in_proj_qkv.weight", *rows)]
        yield WeightRow(f"{DELTA_INPUTS}.weight.{section}", projected, inputs, 0)
    for section, name, length in (("z", "z", values), ("beta", "b", heads), ("alpha", "a", heads)):
        whole = {f"linear_attn.in_proj_{name}.weight": length}
        yield WeightRow(f"{DELTA_INPUTS}.weight.{section}", whole, inputs, 0)
    for section, rows in mixed.items():
        kernel, part = (
            (1, model.size("linear_conv_kernel_dim")),
            ("linear_attn.conv1d.weight", *rows),
        )
        yield WeightRow(f"self_attention.conv1d.weight.{section}", [part], kernel, 0)
    for name in ("dt_bias", "A_log"):
        yield WeightRow(
            f"self_attention.{name}", {f"linear_attn.{name}": heads}, (), 0, float32=True
        )
    yield WeightRow(
        "self_attention.out_norm.weight", {"linear_attn.norm.weight": size}, float32=True
    )
    output = {"linear_attn.out_proj.weight": model.hidden}
    yield WeightRow("self_attention.out_proj.weight", output, (values,), 1)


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
    layers=f"{__name__}.layers:adapt",
    linear_attention=_delta_net,
    linear_heads=("linear_num_key_heads",),
    prediction_names={"transformer_layer": "mtp.layers.{number}", "eh_proj": "mtp.fc"}
    | {"enorm": "mtp.pre_fc_norm_embedding", "hnorm": "mtp.pre_fc_norm_hidden"}
    | {"final_layernorm": "mtp.norm"},
)
