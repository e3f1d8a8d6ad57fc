"""gpt-oss: attention sinks, a window in every other layer, and clamped experts with biases."""

from collections.abc import Iterator

import attrs

from pgkit.arguments import Json
from pgkit.families import table
from pgkit.families.architecture import Architecture
from pgkit.families.family import ROUTER, Family
from pgkit.families.reads import Fields
from pgkit.families.table import WeightRow

_YARN: Json = {"rope_type": "yarn", "factor": 32.0, "truncate": False}
_YARN |= {"original_max_position_embeddings": 4096}


def _prepare(config: Json) -> Json:
    """A null means plain rotary embeddings to transformers 4, and the default to transformers 5."""
    plain = "rope_scaling" in config and str(config.get("transformers_version")).startswith("4")
    unsaid = not (plain or config.get("rope_scaling") or config.get("rope_parameters"))
    return config | {"rope_scaling": _YARN} if unsaid else config


def _weights(model: Architecture, rows: list[WeightRow]) -> Iterator[WeightRow]:
    for row in rows:
        if row.per_expert:
            parts = {row.stacked_name or "": row.shape()[0]}
            yield attrs.evolve(row, parts=parts, stacked_name=None, transposed=True)
        elif row.key.startswith(table.ROUTER):
            yield WeightRow(row.key, {"mlp.router.weight": model.experts}, row.columns)
            yield WeightRow(f"{table.ROUTER}.bias", {"mlp.router.bias": model.experts})
        else:
            yield row
    sinks = {"self_attn.sinks": model.heads}
    yield WeightRow("self_attention.core_attention.softmax_offset", sinks, (), 0)


def _settings(config: Json, model: Architecture) -> Json:
    return {
        "softmax_type": "learnable",
        "glu_linear_offset": 1.0,
        "activation_func_clamp_value": Fields(config).number("swiglu_limit"),
        "bias_dropout_fusion": False,
    }


FAMILY = Family(
    "gpt_oss",
    "GptOssForCausalLM",
    {**ROUTER, "num_local_experts": 128, "num_experts_per_tok": 4, "swiglu_limit": 7.0}
    | {"head_dim": 64, "num_key_value_heads": 8, "attention_bias": True, "sliding_window": 128}
    | {"max_position_embeddings": 131072, "rope_theta": 150000.0, "rms_norm_eps": 1e-5},
    fixed={"mlp_bias": True, "hidden_act": "quick_gelu"},
    only={"swiglu_alpha": 1.702},
    prepare=_prepare,
    window=lambda config, layer: layer % 2 == 0,
    weights=_weights,
    settings=_settings,
    experts_field="num_local_experts",
)
