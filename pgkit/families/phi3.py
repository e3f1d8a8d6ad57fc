"""Phi-3 and Phi-4: Llama with fused projections, a partial rotary embedding and LongRoPE."""

from collections.abc import Iterator

from pgkit.arguments import Json
from pgkit.families.architecture import Architecture
from pgkit.families.family import Family
from pgkit.families.table import WeightRow, joined


def _prepare(config: Json) -> Json:
    """Its first configs had other names for LongRoPE."""
    for name in ("rope_scaling", "rope_parameters"):
        if isinstance(rope := config.get(name), dict):
            kinds = [key for key in ("type", "rope_type") if rope.get(key) in ("su", "yarn")]
            config = config | {name: rope | dict.fromkeys(kinds, "longrope")}
    return config


def _weights(model: Architecture, rows: list[WeightRow]) -> Iterator[WeightRow]:
    queries, keys = model.heads * model.head_size, model.kv_heads * model.head_size
    starts = {"q": 0, "k": queries, "v": queries + keys}
    qkv = {f"self_attn.{name}_proj.weight": start for name, start in starts.items()}
    gate_up = {"mlp.gate_proj.weight": 0, "mlp.up_proj.weight": model.ffn}
    for row in rows:
        row = joined(row, "self_attn.qkv_proj.weight", qkv)
        yield joined(row, "mlp.gate_up_proj.weight", gate_up)


FAMILY = Family(
    "phi3",
    "Phi3ForCausalLM",
    {"max_position_embeddings": 4096, "original_max_position_embeddings": 4096}
    | {"rms_norm_eps": 1e-5, "partial_rotary_factor": 1.0, "sliding_window": None}
    | {"pad_token_id": 32000, "embd_pdrop": 0.0},  # transformers never applies that dropout
    fixed={"long_rope": True},
    only={"resid_pdrop": 0},
    prepare=_prepare,
    window="all",
    weights=_weights,
)
