"""What a layout costs each rank in memory. Pure."""

import functools
import math
from collections import Counter
from collections.abc import Iterable

import attrs

from pgkit.families.architecture import Architecture, LayerKind, kinds_of_layers, stages_of_layers
from pgkit.families.blocks import end_rows
from pgkit.families.family import rows_of_layer
from pgkit.families.registry import FAMILIES
from pgkit.families.table import WeightRow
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
    state_bytes = (2 if weight_bytes == _FP32 else 3) * _FP32
    replicas = layout.dp * layout.cp // layout.optimizer_instances if distributed else 1
    expert_replicas = layout.expt_dp // layout.expt_optimizer_instances if distributed else 1
    stages = []
    for stage, dense, moe_layers in _stages(model, layout.tp, layout.pp, layout.vpp):
        experts = moe_layers * (model.experts // layout.ep) * _expert_size(model, layout.expt_tp)
        count = dense + experts
        owned = math.ceil(dense / replicas) + math.ceil(experts / expert_replicas)
        stages.append(
            Memory(stage, count, count * weight_bytes, count * _FP32, owned * state_bytes)
        )
    return stages


def _elements(rows: Iterable[WeightRow], tp: int) -> int:
    trained = (row for row in rows if not row.buffer)
    return sum(math.prod(row.shape(tp)) // (1 if row.split is None else tp) for row in trained)


@functools.cache
def _rows(model: Architecture, kind: LayerKind) -> list[WeightRow]:
    return rows_of_layer(FAMILIES[model.family], model, kind)


@functools.cache
def _expert_size(model: Architecture, expt_tp: int) -> int:
    return _elements((row for row in _rows(model, LayerKind(True)) if row.per_expert), expt_tp)


@functools.cache
def _stages(model: Architecture, tp: int, pp: int, vpp: int | None) -> list[tuple[int, int, int]]:
    """Each stage, a rank's parameters there but the experts', and how many MoE layers it has."""
    stage_of_layer = stages_of_layers(model, Layout(pp=pp, vpp=vpp))
    kinds = kinds_of_layers(model)
    sizes = {k: _elements((r for r in _rows(model, k) if not r.per_expert), tp) for k in set(kinds)}
    dense = Counter({stage: _elements(end_rows(model, pp, stage), tp) for stage in (0, pp - 1)})
    sparse: Counter[int] = Counter()
    for stage, kind in zip(stage_of_layer, kinds, strict=True):
        dense[stage] += sizes[kind]
        sparse[stage] += kind.sparse
    return [(stage, dense[stage], sparse[stage]) for stage in range(pp)]
