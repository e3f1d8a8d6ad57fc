"""`pgkit layout --model`."""

import re
from typing import Any

import attrs
from rich.console import Console

from pgkit._core.families.architecture import read_architecture
from pgkit._core.families.blocks import dtype_name
from pgkit._drawing.nodes import TENSOR_ROLES, counted
from pgkit._errors import ConfigError
from pgkit._estimate.memory import possible_layouts, stage_memory
from pgkit.cli._terminal import table_of
from pgkit.layout import Layout

_PARTS = ("weights", "gradients", "optimizer", "total")


def survey(
    config: str, fixed: dict[str, Any], gpus_per_node: int, dtype: str, distributed: bool
) -> dict[str, Any]:
    """The model's layouts as JSON-ready data: those with TP inside a node first, then by memory."""
    model, dtype = read_architecture(config), _dtype(dtype)
    weight_bytes = 4 if dtype == "float32" else 2

    def entry(layout: Layout) -> dict[str, Any]:
        stages = stage_memory(model, layout, weight_bytes, distributed=distributed)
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


def _dtype(written: str) -> str:
    # Another number usually names another dtype, and gets no hint. But bfloat has only one width.
    if re.fullmatch(r"bf(loat)?(?!16)\d\d", written):
        raise ConfigError(f"{written!r} is not a dtype for weights. Did you mean 'bfloat16'?")
    return dtype_name(written)


def _crosses(layout: Layout, role: str, gpus_per_node: int) -> bool:
    """Without listing the groups: they interleave to fill blocks, which a node must not cut."""
    first = layout.group_of(role, 0) or ()
    if len(first) == 1 or layout.world_size <= gpus_per_node:
        return False
    return gpus_per_node % (len(first) * first[1]) != 0


def print_survey(console: Console, found: dict[str, Any], limit: int) -> None:
    model, entries = found["model"], found["layouts"]
    experts = f", {counted(model['experts'], 'expert')}" if model["experts"] else ""
    console.print(
        f"{model['family']}: {counted(model['layers'], 'layer')}{experts}, "
        f"{model['parameters']:,} parameters",
        style="bold",
    )
    largest = max(entry["total"] for entry in entries[:limit])
    unit, scale = ("GiB", 2**30) if largest >= 2**30 else ("MiB", 2**20)
    adam = "distributed Adam" if found["distributed_optimizer"] else "Adam"
    console.print(f"{counted(len(entries), 'layout')} on {counted(found['world_size'], 'rank')}.")
    console.print(
        f"{unit} on the fullest rank, with {found['dtype']} weights, float32 gradients and {adam}. "
        "Activations come on top.\n"
    )

    sizes = [entry["layout"] | entry for entry in entries[:limit]]
    axes = ["tp", "pp", *(axis for axis in ("vpp", "cp") if (sizes[0][axis] or 1) > 1), "dp"]
    axes += ["ep", "expt_tp", "expt_dp"] if model["experts"] else []
    rows = [
        [
            *(f"{row[axis]:,}{'*' * (axis in row['crosses_nodes'])}" for axis in axes),
            *(f"{row[part] / scale:,.2f}" for part in _PARTS),
        ]
        for row in sizes
    ]
    console.print(table_of([*axes, *_PARTS], rows, words=()))
    if any(row["crosses_nodes"] for row in sizes):
        console.print(f"* crosses nodes of {found['gpus_per_node']} GPUs", style="yellow")
    if len(entries) > limit:
        console.print(f"and {len(entries) - limit:,} more: fix sizes (--pp 4), or raise --limit.")
