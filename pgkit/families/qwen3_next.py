"""Qwen3-Next: Qwen3.5 with experts, and its delta nets' inputs laid out by key head."""

from collections.abc import Iterator

import attrs

from pgkit.families.architecture import Architecture
from pgkit.families.family import ROUTER
from pgkit.families.qwen3_5_text import DELTA_INPUTS
from pgkit.families.qwen3_5_text import FAMILY as _DENSE
from pgkit.families.table import WeightRow

_FUSED = {"in_proj_qkvz": ("query", "key", "value", "z"), "in_proj_ba": ("beta", "alpha")}


def _weights(model: Architecture, rows: list[WeightRow]) -> Iterator[WeightRow]:
    heads, by_key = model.size("linear_num_key_heads"), {row.key: row for row in rows}
    for name, sections in _FUSED.items():
        keys = (f"{DELTA_INPUTS}.weight.{section}" for section in sections)
        lengths = {key: by_key[key].shape()[0] // heads for key in keys if key in by_key}
        stride, before = sum(lengths.values()), 0
        for key, length in lengths.items():
            starts = range(before, heads * stride, stride)
            parts = [(f"linear_attn.{name}.weight", length, start) for start in starts]
            by_key[key], before = attrs.evolve(by_key[key], parts=parts), before + length
    yield from _DENSE.weights(model, list(by_key.values()))


FAMILY = attrs.evolve(
    _DENSE,
    model_type="qwen3_next",
    model_class="Qwen3NextForCausalLM",
    defaults={**_DENSE.defaults, **ROUTER, "num_key_value_heads": 2, "norm_topk_prob": True}
    | {"num_local_experts": 512, "num_experts_per_tok": 10, "moe_intermediate_size": 512}
    | {"shared_expert_intermediate_size": 512, "decoder_sparse_step": 1, "mlp_only_layers": None},
    weights=_weights,
    experts_field="num_experts",
)
