"""Nemotron's hybrids. A layer has one of Mamba-2, attention, an MLP without a gate, and experts."""

import math
from collections.abc import Iterator

import attrs

from pgkit.arguments import Json
from pgkit.families.architecture import Architecture
from pgkit.families.family import Family
from pgkit.families.reads import NO_EQUIVALENT, Fields
from pgkit.families.table import WeightRow

_SYMBOLS = {"mamba": "M", "linear_attention": "M", "attention": "*", "full_attention": "*"}
_SYMBOLS |= {"mlp": "-", "moe": "E"}
_SIZES = {"mamba_num_heads": 128, "mamba_head_dim": 64, "n_groups": 8, "ssm_state_size": 128}
_WIDTH = 4  # of Megatron's convolution
_EXPERTS = {"num_local_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 7688}
_EXPERTS |= {"moe_shared_expert_intermediate_size": 7688, "n_group": 1, "topk_group": 1}
# They choose kernels, caches and first weights, or transformers reads them nowhere.
_WITHOUT_EFFECT = (
    *("use_mamba_kernels", "chunk_size", "mamba_ssm_cache_dtype", "num_logits_to_keep", "expand"),
    *("time_step_min", "time_step_max", "time_step_floor", "rescale_prenorm_residual"),
    *("moe_shared_expert_overlap", "mtp_layers_block_type", "n_shared_experts"),
)
_NAMES = {"input_layernorm.": "norm.", "post_attention_layernorm.": "norm."}
_NAMES |= {"self_attn.": "mixer.", "mlp.": "mixer."}


def _pattern(config: Json) -> str:
    fields = Fields(config)
    for name in ("layers_block_type", "layer_types"):
        if kinds := fields.items(name):
            if not all(str(kind) in _SYMBOLS for kind in kinds):
                raise fields.refuse(name, f"is not valid. List any of {', '.join(_SYMBOLS)}.")
            return "".join(_SYMBOLS[str(kind)] for kind in kinds)
    pattern = fields.get("hybrid_override_pattern", "ME*-")
    if not (isinstance(pattern, str) and pattern) or pattern.strip("M*-E"):
        raise fields.refuse("hybrid_override_pattern", "is not valid. Give a string of M*-E.")
    return pattern


def _prepare(config: Json) -> Json:
    pattern = _pattern(config)
    return config | {
        "hybrid_layer_pattern": pattern,
        "num_hidden_layers": len(pattern),
        "layer_types": ["linear_attention" if x == "M" else "full_attention" for x in pattern],
        "mlp_only_layers": [number for number, symbol in enumerate(pattern) if symbol != "E"],
        "rms_norm_eps": config["layer_norm_epsilon"],
        "n_groups": config.get("mamba_n_groups", config["n_groups"]),
    }


def _mamba(model: Architecture) -> Iterator[WeightRow]:
    heads, head_size, groups, state_size = map(model.size, _SIZES)
    inner, shared = heads * head_size, groups * state_size

    def sections(name: str, columns: tuple[int, ...], sizes: dict[str, int]) -> Iterator[WeightRow]:
        start = 0
        for section, size in sizes.items():
            yield WeightRow(f"{name}.{section}", [(name, size, start)], columns, 0)
            start += size

    mixed = {"x": inner, "B": shared, "C": shared}
    yield WeightRow("mixer.in_proj.layer_norm_weight", {"norm.weight": model.hidden})
    yield from sections("mixer.in_proj.weight", (model.hidden,), {"z": inner, **mixed, "dt": heads})
    yield from sections("mixer.conv1d.weight", (1, _WIDTH), mixed)
    yield from sections("mixer.conv1d.bias", (), mixed)
    for name in ("mixer.dt_bias", "mixer.A_log", "mixer.D"):
        yield WeightRow(name, {name: heads}, (), 0, float32=True)
    yield WeightRow("mixer.norm.weight", {"mixer.norm.weight": inner}, (), 0)
    yield WeightRow("mixer.out_proj.weight", {"mixer.out_proj.weight": model.hidden}, (inner,), 1)


def _weights(model: Architecture, rows: list[WeightRow]) -> Iterator[WeightRow]:
    for row in rows:
        stacked = row.stacked_name and row.stacked_name.replace("mlp.", "mixer.")
        yield attrs.evolve(
            row,
            parts=[part for part in row.parts if ".gate_proj." not in part.name],
            gated=False,
            stacked_name=stacked and stacked.replace("gate_up_proj", "up_proj"),
        ).renamed(_NAMES)


def _settings(config: Json, model: Architecture) -> Json:
    fields = Fields(config)
    heads, head_size, groups, state_size = map(fields.count, _SIZES)
    if heads % groups:
        raise fields.refuse("n_groups", f"does not divide mamba_num_heads={heads}. Correct it.")
    for name in ("time_step_limit", "mamba_dt_limit"):
        # transformers 5 writes infinity as {"__float__": "Infinity"}.
        ends = [
            end.get("__float__") if isinstance(end, dict) else end for end in fields.items(name)
        ]
        if ends and [math.inf if end == "Infinity" else end for end in ends] != [0, math.inf]:
            raise fields.refuse(name, f"{NO_EQUIVALENT} It takes only 0 and infinity.")
    return {
        "is_hybrid_model": True,
        "gated_linear_unit": False,
        "mamba_num_heads": heads,
        "mamba_head_dim": head_size,
        "mamba_num_groups": groups,
        "mamba_state_dim": state_size,
    }


FAMILY = Family(
    "nemotron_h",
    "NemotronHForCausalLM",
    {**_SIZES, **_EXPERTS, "num_hidden_layers": 4, "num_key_value_heads": 8, "head_dim": 128}
    | {"max_position_embeddings": 4096, "layer_norm_epsilon": 1e-5, "num_nextn_predict_layers": 0}
    | {"norm_topk_prob": True, "routed_scaling_factor": 1.0, "output_router_logits": False}
    | dict.fromkeys(("layers_block_type", "hybrid_layer_pattern", "mlp_only_layers"))
    | dict.fromkeys(("time_step_limit", *_WITHOUT_EFFECT)),
    fixed={"scoring_func": "sigmoid", "hidden_act": "relu2"},
    only={"mlp_hidden_act": "relu2", "mamba_hidden_act": "silu", "hidden_dropout": 0}
    | {"conv_kernel": _WIDTH, "mamba_d_conv": _WIDTH, "moe_latent_size": None}
    | {"use_conv_bias": True, "mamba_conv_bias": True, "sliding_window": None}
    | dict.fromkeys(("attention_bias", "mlp_bias", "use_bias", "mamba_proj_bias"), False)
    | {"residual_in_fp32": False, "tie_word_embeddings": False},
    prepare=_prepare,
    sizes=tuple(_SIZES),
    weights=_weights,
    settings=_settings,
    linear_attention=_mamba,
    linear_heads=("n_groups",),
    experts_field="n_routed_experts",
    prefixes={
        # transformers 5.9 saves the second of these.
        "model.embed_tokens.": ("backbone.embeddings.", "backbone.embedding.", "model.embeddings."),
        "model.layers.": ("backbone.layers.", "model.layers."),
        "model.norm.": ("backbone.norm_f.", "model.norm_f."),
    },
)
