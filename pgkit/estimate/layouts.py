"""The layouts that a model can take. Pure."""

import contextlib
import itertools
from collections.abc import Iterator

import attrs

from pgkit.arguments import ITEMSIZES, Json, as_weight_dtype
from pgkit.errors import LayoutError
from pgkit.estimate.memory import stage_memory
from pgkit.families.architecture import Architecture, check_layout
from pgkit.families.fields import read_architecture
from pgkit.layout import Layout
from pgkit.layout.drawing.nodes import TENSOR_ROLES
from pgkit.layout.ranks import divisors


def describe_layouts(
    config: str, fixed: dict[str, object], gpus_per_node: int, dtype: str, distributed: bool
) -> dict[str, object]:
    """The model's layouts as JSON-ready data: those with TP inside a node first, then by memory."""
    model, dtype = read_architecture(config), as_weight_dtype(dtype)

    def entry(layout: Layout) -> dict[str, object]:
        stages = stage_memory(model, layout, ITEMSIZES[dtype], distributed=distributed)
        fullest = max(stages, key=lambda stage: stage.total)
        roles = TENSOR_ROLES if model.experts else TENSOR_ROLES[:1]
        return {
            "layout": layout.to_dict(),
            "dp": layout.dp,
            "expt_dp": layout.expt_dp,
            "crosses_nodes": [role for role in roles if _crosses(layout, role, gpus_per_node)],
            **attrs.asdict(fullest),
            "total": fullest.total,
        }

    entries = map(entry, possible_layouts(model, fixed))
    return {
        "model": {
            "family": model.family,
            "layers": model.layers,
            "experts": model.experts,
            "parameters": stage_memory(model, Layout())[0].parameters,
        },
        "world_size": fixed["world_size"],
        "gpus_per_node": gpus_per_node,
        "dtype": dtype,
        "distributed_optimizer": distributed,
        "layouts": sorted(entries, key=lambda e: (bool(e["crosses_nodes"]), e["total"])),
    }


def possible_layouts(model: Architecture, fixed: Json) -> list[Layout]:
    """Every `tp`, `pp`, `ep` and `expt_tp` that the model can take. `fixed` has `world_size`.

    Raises:
        LayoutError: There is none. The message says what is wrong with the fixed sizes.
    """
    world_size = fixed["world_size"]

    def fitting(axis: str) -> Iterator[int]:
        for size in divisors(world_size):
            alone: Json = {"expt_tp": 1, axis: size}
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


def _checked(model: Architecture, sizes: Json) -> Layout:
    layout = Layout(**sizes)
    check_layout(model, layout)
    return layout


def _crosses(layout: Layout, role: str, gpus_per_node: int) -> bool:
    """Without listing the groups: they interleave to fill blocks, which a node must not cut."""
    first = layout.group_of(role, 0) or ()
    if len(first) == 1 or layout.world_size <= gpus_per_node:
        return False
    return gpus_per_node % (len(first) * first[1]) != 0
