"""DeepSeek-V3 and Kimi-K2: latent attention, shared experts, and sigmoid routing by groups."""

from collections.abc import Iterator

from pgkit.arguments import Json
from pgkit.families.architecture import Architecture
from pgkit.families.family import Family
from pgkit.families.reads import Fields
from pgkit.families.table import WeightRow

SIGMOID_ROUTING: Json = {"norm_topk_prob": True, "n_shared_experts": 1, "num_experts_per_tok": 8}
SIGMOID_ROUTING |= {"output_router_logits": False, "num_nextn_predict_layers": 1}
PREDICTION_NAMES = {
    "transformer_layer": "model.layers.{layer}",
    **{name: f"model.layers.{{layer}}.{name}" for name in ("enorm", "hnorm", "eh_proj")},
    "final_layernorm": "model.layers.{layer}.shared_head.norm",
    "embedding": "model.layers.{layer}.embed_tokens",
    "output_layer": "model.layers.{layer}.shared_head.head",
}
_SIZES = {"q_lora_rank": 1536, "kv_lora_rank": 512, "v_head_dim": 128}
_SIZES |= {"qk_nope_head_dim": 128, "qk_rope_head_dim": 64}
_LATENT_EPSILON = 1e-6  # whatever rms_norm_eps is


def _latent_attention(model: Architecture) -> Iterator[WeightRow]:
    q_rank, kv_rank, value, plain, rotary = map(model.size, _SIZES)

    def linear(key: str, name: str, rows: int, columns: int, split: int = 0) -> WeightRow:
        parts = {f"self_attn.{name}.weight": rows}
        return WeightRow(f"self_attention.linear_{key}.weight", parts, (columns,), split)

    def norm(x: str, size: int) -> WeightRow:
        key = f"self_attention.linear_{x}_up_proj.layer_norm_weight"
        return WeightRow(key, {f"self_attn.{x}_a_layernorm.weight": size})

    yield WeightRow("input_layernorm.weight", {"input_layernorm.weight": model.hidden})
    if q_rank:
        yield linear("q_down_proj", "q_a_proj", q_rank, model.hidden)
        yield norm("q", q_rank)
        yield linear("q_up_proj", "q_b_proj", model.heads * (plain + rotary), q_rank)
    else:
        yield linear("q_proj", "q_proj", model.heads * (plain + rotary), model.hidden)
    yield linear("kv_down_proj", "kv_a_proj_with_mqa", kv_rank + rotary, model.hidden)
    yield norm("kv", kv_rank)
    yield linear("kv_up_proj", "kv_b_proj", model.heads * (plain + value), kv_rank)
    yield linear("proj", "o_proj", model.hidden, model.heads * value, 1)


def _weights(model: Architecture, rows: list[WeightRow]) -> list[WeightRow]:
    return [*_latent_attention(model), *(row for row in rows if row.key.startswith("mlp."))]


def _settings(config: Json, model: Architecture) -> Json:
    fields = Fields(config)
    return {
        "multi_latent_attention": True,
        "qk_layernorm": True,
        "q_lora_rank": model.size("q_lora_rank") or None,
        "kv_lora_rank": fields.count("kv_lora_rank"),
        "qk_head_dim": fields.count("qk_nope_head_dim"),
        "qk_pos_emb_head_dim": fields.count("qk_rope_head_dim"),
        "v_head_dim": fields.count("v_head_dim"),
    }


def _layer_options(config: Json, model: Architecture) -> Json | None:
    same = Fields(config).number("rms_norm_eps", zero=True) == _LATENT_EPSILON
    return None if same else {"latent_epsilon": _LATENT_EPSILON}


FAMILY = Family(
    "deepseek_v3",
    "DeepseekV3ForCausalLM",
    {**SIGMOID_ROUTING, **_SIZES, "max_position_embeddings": 4096}
    | {"num_local_experts": 256, "moe_intermediate_size": 2048, "first_k_dense_replace": 3}
    | {"n_group": 8, "topk_group": 4, "routed_scaling_factor": 2.5},
    fixed={"scoring_func": "sigmoid", "num_key_value_heads": None},
    only={"rope_interleave": True, "attention_bias": False, "moe_layer_freq": 1}
    | {"scoring_func": "sigmoid", "topk_method": "noaux_tc"},
    prepare=lambda config: config | {"head_dim": config["v_head_dim"]},
    sizes=tuple(_SIZES),
    weights=_weights,
    settings=_settings,
    layers=f"{__name__}.layers:adapt",
    layers_take_engine=True,
    layer_options=_layer_options,
    experts_field="n_routed_experts",
    prediction_names=PREDICTION_NAMES,
)
