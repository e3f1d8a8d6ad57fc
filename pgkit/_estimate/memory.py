"""The layouts that a model can take, and what each costs a rank. Pure."""

import contextlib
import functools
import itertools
import math
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any

import attrs

from pgkit._core.families.architecture import Architecture, check_layout, layers_per_chunk
from pgkit._core.families.blocks import rank_blocks
from pgkit._core.families.table import EMBEDDING
from pgkit._errors import LayoutError
from pgkit._ranks import divisors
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


def possible_layouts(model: Architecture, fixed: Mapping[str, Any]) -> list[Layout]:
    """Every `tp`, `pp`, `ep` and `expt_tp` that the model can take. `fixed` has `world_size`.

    Raises:
        LayoutError: There is none. The message says what is wrong with the fixed sizes.
    """
    world_size = fixed["world_size"]

    def fitting(axis: str) -> Iterator[int]:
        for size in divisors(world_size):
            alone: dict[str, Any] = {"expt_tp": 1, axis: size}
            with contextlib.suppress(LayoutError):
                check_layout(model, Layout(**alone))
                yield size

    axes = ("tp", "pp", "ep", "expt_tp") if model.experts else ("tp", "pp")
    free = [axis for axis in axes if axis not in fixed]
    layouts = []
    for sizes in itertools.product(*map(fitting, free)):
        with contextlib.suppress(LayoutError):
            layouts.append(_checked(model, {**fixed, **dict(zip(free, sizes, strict=True))}))
    least = dict.fromkeys(free, 1) | ({"pp": 2} if fixed.get("vpp", 1) > 1 else {})
    return layouts or [_checked(model, {**least, **fixed})]


def _checked(model: Architecture, sizes: Mapping[str, Any]) -> Layout:
    layout = Layout(**sizes)
    check_layout(model, layout)
    return layout


def stage_memory(
    model: Architecture, layout: Layout, weight_bytes: int = 2, *, distributed: bool = True
) -> list[Memory]:
    """By stage, with fp32 gradients and Adam: two moments, and an fp32 copy of 16-bit weights.

    The `distributed` optimizer divides its state among the replicas.
    """
    parts = _parts(model, layout.tp, layout.expt_tp)
    state_bytes = (2 if weight_bytes == _FP32 else 3) * _FP32
    replicas, expert_replicas = (layout.dp * layout.cp, layout.expt_dp) if distributed else (1, 1)
    dense_layers, moe_layers = _layers_by_stage(model, layout.pp, layout.vpp)
    stages = []
    for stage in range(layout.pp):
        first, last = stage == 0, stage == layout.pp - 1
        # A tied output layer is a second copy, unless one stage has both ends.
        tables = first + (last and not (first and model.tied))
        dense = tables * parts.table + last * model.hidden
        dense += dense_layers[stage] * parts.dense_layer + moe_layers[stage] * parts.moe_layer
        experts = moe_layers[stage] * (model.experts // layout.ep) * parts.expert
        count = dense + experts
        owned = math.ceil(dense / replicas) + math.ceil(experts / expert_replicas)
        stages.append(
            Memory(stage, count, count * weight_bytes, count * _FP32, owned * state_bytes)
        )
    return stages


@attrs.frozen
class _Parts:
    """One rank's parameters in each part of a model. `moe_layer` is without its experts."""

    table: int
    dense_layer: int
    moe_layer: int
    expert: int


@functools.cache
def _parts(model: Architecture, tp: int, expt_tp: int) -> _Parts:
    """Counted on one-layer models, since listing every block of every layout would take minutes."""

    def count(*, moe: bool, having: str) -> int:
        one_layer = attrs.evolve(model, layers=1, moe_layers=(0,) if moe else ())
        layout = Layout(tp=tp, expt_tp=expt_tp, ep=model.experts if moe else 1)
        blocks = rank_blocks(one_layer, layout, 0)
        return sum(block.box.numel for block in blocks if having in block.key)

    table, dense_layer = count(moe=False, having=EMBEDDING), count(moe=False, having=".layers.")
    if not model.experts:
        return _Parts(table, dense_layer, 0, 0)
    expert = count(moe=True, having=".experts.")
    return _Parts(table, dense_layer, count(moe=True, having=".layers.") - expert, expert)


@functools.cache
def _layers_by_stage(
    model: Architecture, pp: int, vpp: int | None
) -> tuple[Counter[int], Counter[int]]:
    """How many dense layers and how many MoE layers each stage has."""
    chunks = enumerate(layers_per_chunk(model, Layout(pp=pp, vpp=vpp)))
    stage_of_layer = [chunk % pp for chunk, count in chunks for _ in range(count)]
    moe = Counter(stage_of_layer[layer] for layer in model.moe_layers)
    return Counter(stage_of_layer) - moe, moe
