"""What a layout costs each rank in memory. Pure."""

import functools
import math
from collections import Counter
from collections.abc import Iterable

import attrs

from pgkit._core.families.architecture import Architecture, layers_per_chunk
from pgkit._core.families.blocks import end_rows
from pgkit._core.families.registry import FAMILIES
from pgkit._core.families.table import WeightRow
from pgkit.layout import Layout

_FP32 = 4


@attrs.frozen
class Memory:
    """What each rank of one pipeline stage holds: a count of parameters, then bytes."""

    stage: int
    parameters: int
    weights: int
    gradients: int
    optimizer: int

    @property
    def total(self) -> int:
        return self.weights + self.gradients + self.optimizer


def stage_memory(
    model: Architecture, layout: Layout, weight_bytes: int = 2, *, distributed: bool = True
) -> list[Memory]:
    """By stage, with fp32 gradients and Adam: two moments, and an fp32 copy of 16-bit weights.

    The `distributed` optimizer divides its state among the replicas of an instance.
    """
    dense_layer, moe_layer, expert = _layer_sizes(model, layout.tp, layout.expt_tp)
    state_bytes = (2 if weight_bytes == _FP32 else 3) * _FP32
    replicas = layout.dp * layout.cp // layout.optimizer_instances if distributed else 1
    expert_replicas = layout.expt_dp // layout.expt_optimizer_instances if distributed else 1
    dense_layers, moe_layers = _layers_by_stage(model, layout.pp, layout.vpp)
    stages = []
    for stage in range(layout.pp):
        outer = end_rows(model, layout.pp, stage) if stage in (0, layout.pp - 1) else []
        dense = _elements(outer, layout.tp)
        dense += dense_layers[stage] * dense_layer + moe_layers[stage] * moe_layer
        experts = moe_layers[stage] * (model.experts // layout.ep) * expert
        count = dense + experts
        owned = math.ceil(dense / replicas) + math.ceil(experts / expert_replicas)
        stages.append(
            Memory(stage, count, count * weight_bytes, count * _FP32, owned * state_bytes)
        )
    return stages


def _elements(rows: Iterable[WeightRow], tp: int) -> int:
    return sum(math.prod(row.shape(tp)) // (1 if row.split is None else tp) for row in rows)


@functools.cache
def _layer_sizes(model: Architecture, tp: int, expt_tp: int) -> tuple[int, int, int]:
    """One rank's parameters in a dense layer, in an MoE layer but its experts, and in an expert."""
    dense, moe = (FAMILIES[model.family].layer(model, sparse=sparse) for sparse in (False, True))
    shared, own = ([row for row in moe if row.per_expert == flag] for flag in (False, True))
    return _elements(dense, tp), _elements(shared, tp), _elements(own, expt_tp)


@functools.cache
def _layers_by_stage(
    model: Architecture, pp: int, vpp: int | None
) -> tuple[Counter[int], Counter[int]]:
    """How many dense layers and how many MoE layers each stage has."""
    chunks = enumerate(layers_per_chunk(model, Layout(pp=pp, vpp=vpp)))
    stage_of_layer = [chunk % pp for chunk, count in chunks for _ in range(count)]
    moe = Counter(stage_of_layer[layer] for layer in model.moe_layers)
    return Counter(stage_of_layer) - moe, moe
