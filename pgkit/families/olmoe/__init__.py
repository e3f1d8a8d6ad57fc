"""OLMoE: experts in every layer, and norms over all of the query and key heads together."""

from collections.abc import Iterator

from pgkit.families.architecture import Architecture
from pgkit.families.family import ROUTER, Family
from pgkit.families.table import WeightRow


def _weights(model: Architecture, rows: list[WeightRow]) -> Iterator[WeightRow]:
    heads = {"self_attn.q_norm.weight": model.heads, "self_attn.k_norm.weight": model.kv_heads}
    for row in rows:
        name = row.parts[0].name
        yield WeightRow(row.key, {name: heads[name] * model.head_size}) if name in heads else row


FAMILY = Family(
    "olmoe",
    "OlmoeForCausalLM",
    {**ROUTER, "router_aux_loss_coef": 0.01, "norm_topk_prob": False, "attention_bias": False}
    | {"max_position_embeddings": 4096, "rms_norm_eps": 1e-5, "pad_token_id": 1}
    | {"num_local_experts": 64, "num_experts_per_tok": 8},
    fixed={"qk_norm": True},
    only={"clip_qkv": None},
    weights=_weights,
    layers=f"{__name__}.layers:adapt",
    layers_take_engine=True,
    experts_field="num_experts",
)
