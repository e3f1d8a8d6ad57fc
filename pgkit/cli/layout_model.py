"""`pgkit layout --model`."""

from rich.console import Console

from pgkit.arguments import Json
from pgkit.cli.terminal import table_of
from pgkit.layout.drawing.nodes import counted

_PARTS = ("weights", "gradients", "optimizer", "total")


def print_layouts(console: Console, found: Json, limit: int) -> None:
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
            *(f"{row[axis]:,}{'*' if axis in row['crosses_nodes'] else ''}" for axis in axes),
            *(f"{row[part] / scale:,.2f}" for part in _PARTS),
        ]
        for row in sizes
    ]
    console.print(table_of([*axes, *_PARTS], rows, words=()))
    if any(row["crosses_nodes"] for row in sizes):
        console.print(f"* crosses nodes of {found['gpus_per_node']} GPUs", style="yellow")
    if len(entries) > limit:
        console.print(f"and {len(entries) - limit:,} more: fix sizes (--pp 4), or raise --limit.")
