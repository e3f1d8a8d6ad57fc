"""Phi-3 and Phi-4: Llama with fused projections, a partial rotary embedding and LongRoPE."""

import math
from collections.abc import Iterator

import attrs

from pgkit.arguments import Json, number_spelled
from pgkit.families.architecture import Architecture
from pgkit.families.family import Family
from pgkit.families.reads import Fields
from pgkit.families.rotary import rope_fields
from pgkit.families.table import WeightRow, joined


@attrs.frozen
class LongRope:
    """A sequence of more than `context` tokens takes the `long` divisors of the frequencies."""

    base: float
    short: tuple[float, ...]
    long: tuple[float, ...]
    context: int
    scale: float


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


def _layer_options(config: Json, model: Architecture) -> Json | None:
    fields = Fields(config)
    if (rope := rope_fields(fields)).get("rope_type") != "longrope":
        return None
    count = int(model.head_size * rope.number("partial_rotary_factor", 1)) // 2

    def divisors(name: str) -> tuple[float, ...]:
        numbers = tuple(map(number_spelled, rope.items(name)))
        if len(numbers) != count or not all(0 < number < math.inf for number in numbers):
            raise rope.refuse(name, f"is not valid. Give {count} numbers above 0.")
        return numbers

    context = rope.count("original_max_position_embeddings")
    factor = rope.number("factor", fields.count("max_position_embeddings") / context)
    stretch = math.log(max(factor, 1)) / math.log(max(context, 2))
    scale = rope.number("attention_factor", math.sqrt(1 + stretch))
    short, long = divisors("short_factor"), divisors("long_factor")
    return {"long_rope": LongRope(rope.number("rope_theta"), short, long, context, scale)}


FAMILY = Family(
    "phi3",
    "Phi3ForCausalLM",
    {"max_position_embeddings": 4096, "original_max_position_embeddings": 4096}
    | {"rms_norm_eps": 1e-5, "partial_rotary_factor": 1.0, "sliding_window": None}
    | {"pad_token_id": 32000, "embd_pdrop": 0.0},  # transformers never applies that dropout
    only={"resid_pdrop": 0},
    prepare=_prepare,
    window="all",
    weights=_weights,
    layers=f"{__name__}.layers:adapt",
    layers_take_engine=True,
    layer_options=_layer_options,
    own_rotary=("longrope",),
)
