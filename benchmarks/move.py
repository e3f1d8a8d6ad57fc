"""A run's whole state to another layout, by `Resharder` and by a checkpoint; and `pgkit export`."""

import functools
import shutil
import statistics
import tempfile
from pathlib import Path

import torch.distributed as dist
from megatron.core.models.gpt import GPTModel

from benchmarks.reshard import LLAMA, MIB, peak_bytes, seconds
from benchmarks.table import Row, print_table
from benchmarks.training import resident_megabytes
from pgkit import Layout, ProcessGroupCollection, training
from pgkit.checkpoint import load_checkpoint, save_checkpoint
from pgkit.hf.from_checkpoint.export import export_checkpoint
from pgkit.reshard import Resharder
from pgkit.tensors.optimizer import MASTER_PREFIX
from pgkit.tensors.view import ModelView
from pgkit.testing import run_ranks

MODEL = LLAMA | {"num_hidden_layers": 2}  # 47M parameters, 626 MiB with Adam's state
DEEP_MODEL = LLAMA | {"num_hidden_layers": 16}  # 514 MB, and 17 MB in its largest tensor
SOURCE = Layout(4, tp=2)
TARGETS = {"TP 4": Layout(4, tp=4), "PP 2, DP 2": Layout(4, pp=2)}
BUCKET_BYTES = 16 * MIB
REPEATS = 3


def chunks_of(described: dict, groups: ProcessGroupCollection) -> list:
    config = training.convert_config(described, {"param_dtype": "bf16"}, groups=groups)
    config.perform_initialization = False  # the values do not matter, or are set afterwards
    spec = training.gpt_layer_spec(config, groups=groups)
    sizes = training.gpt_model_kwargs(described, groups=groups)
    return training.get_model(
        lambda **stage: GPTModel(config, spec, **sizes, **stage), wrap_with_ddp=False, groups=groups
    )


def build(groups: ProcessGroupCollection) -> tuple:
    model = training.wrap_model(chunks_of(MODEL, groups))
    return model, training.get_optimizer(model, {"lr": 1e-4})


def state_of(run: tuple, groups: ProcessGroupCollection) -> list:
    view = ModelView.of(run[0], groups)
    return [*view.shards(), *view.read_optimizer(run[1], view.shards()).shards]


def value_of(shard) -> int:
    """A master equals its weight."""
    return len(shard.key.removeprefix(MASTER_PREFIX))


def through_disk(folder: Path, source: tuple, target: tuple) -> None:
    save_checkpoint(folder, 0, *source)
    load_checkpoint(folder, *target)


def one_move(folder: Path, source: tuple, groups: ProcessGroupCollection) -> dict:
    target = build(groups)
    options = {"optimizers": (source[1], target[1]), "bucket_bytes": BUCKET_BYTES}

    def in_memory() -> None:
        with Resharder(source[0], target[0], **options) as resharder:
            resharder.run()

    with Resharder(source[0], target[0], **options) as planned:
        found = {"peak": peak_bytes(planned.run)}
        assert all((s.tensor == value_of(s)).all() for s in state_of(target, groups)), "values"
        turns = []
        for _ in range(REPEATS):
            disk = functools.partial(through_disk, folder, source, target)
            turns.append([seconds(way) for way in (planned.run, in_memory, disk)])
            if dist.get_rank() == 0:
                shutil.rmtree(folder)
    medians = map(statistics.median, zip(*turns, strict=True))
    return found | dict(zip(("run", "once", "disk"), medians, strict=True))


def on_rank(folder: Path) -> dict:
    found = {}
    with ProcessGroupCollection.create(SOURCE) as groups:
        source = build(groups)
        weights = ModelView.of(source[0], groups).shards()
        for shard in weights:
            shard.tensor.fill_(value_of(shard))
        for shard in state_of(source, groups):
            shard.tensor.fill_(value_of(shard))
        for name, layout in TARGETS.items():
            with ProcessGroupCollection.create(layout) as target:
                found[name] = one_move(folder / "moved", source, target)
    return found


def save_deep_model(folder: Path) -> None:
    with ProcessGroupCollection.create(Layout(tp=2)) as groups:
        save_checkpoint(folder / "run", 0, chunks_of(DEEP_MODEL, groups))


def export_megabytes(folder: Path) -> float:
    """How far the resident memory of a process rises."""
    Path("/proc/self/clear_refs").write_text("5")
    before = resident_megabytes("VmRSS")
    export_checkpoint(str(folder / "run"), str(folder / "exported"))
    return resident_megabytes("VmHWM") - before


def measure() -> list[Row]:
    with tempfile.TemporaryDirectory() as name:
        ranks = run_ranks(on_rank, 4, folder := Path(name), timeout=600)
        run_ranks(save_deep_model, 2, folder)
        (grown,) = run_ranks(export_megabytes, 1, folder)
        size = sum(file.stat().st_size for file in (folder / "exported").iterdir())
    rows = []
    for target in TARGETS:
        most = {what: max(rank[target][what] for rank in ranks) for what in ranks[0][target]}
        move, disk = f"TP 2, DP 2 to {target}", ("save and load", most["disk"])
        bound = ("two buckets", 2 * BUCKET_BYTES / MIB)
        rows += [
            Row(f"{move}: run", "s", most["run"], *disk),
            Row(f"{move}: plan, run and close", "s", most["once"], *disk),
            Row(f"{move}: extra memory", "MiB", most["peak"] / MIB, *bound),
        ]
    return [*rows, Row("pgkit export: extra memory", "MB", grown, "the weights", size / 1e6)]


if __name__ == "__main__":
    print_table({"move": measure()})
