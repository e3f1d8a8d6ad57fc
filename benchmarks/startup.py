"""The wait before any work: starting test ranks, importing, and planning a layout."""

import os
import statistics
import subprocess
import sys
import tempfile
import time
import warnings
from pathlib import Path

import torch.distributed as dist
import torch.multiprocessing

from benchmarks.table import Row, print_table
from pgkit.testing import run_ranks

RANKS = 8
DEEPSEEK = Path(__file__).parents[1] / "tests/families/published/deepseek-ai--DeepSeek-V3.json"


def use_megatron() -> None:
    with warnings.catch_warnings(action="ignore"):
        from megatron.core.utils import get_pg_size

    dist.barrier()
    assert get_pg_size(dist.group.WORLD) == RANKS


def spawned(rank: int, folder: str) -> None:
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=RANKS)
    use_megatron()
    dist.destroy_process_group()


def seconds(call, *args) -> float:
    start = time.perf_counter()
    call(*args)
    return time.perf_counter() - start


def import_milliseconds(statement: str) -> float:
    """In a new interpreter, whose own start is not counted."""
    program = f"import time; t = time.perf_counter(); {statement}; print(time.perf_counter() - t)"
    return float(subprocess.check_output([sys.executable, "-W", "ignore", "-c", program])) * 1e3


def measure() -> list[Row]:
    first, *warm = (seconds(run_ranks, use_megatron, RANKS) for _ in range(8))
    with tempfile.TemporaryDirectory() as folder:
        spawn = seconds(torch.multiprocessing.spawn, spawned, (folder,), RANKS)
    statements = ("import pgkit; pgkit.Layout(64, tp=8, pp=2)", "import megatron.core")
    runs = [[import_milliseconds(statement) for statement in statements] for _ in range(2)]
    ours, theirs = map(min, zip(*runs, strict=True))
    plan = [sys.executable, "-m", "pgkit", "layout", "--model", DEEPSEEK, "--world-size", "2048"]
    planning = min(seconds(subprocess.check_output, plan) for _ in range(2)) * 1e3
    peer = "torch.multiprocessing.spawn"
    return [
        Row(f"start {RANKS} ranks, warm", "s", statistics.median(warm), peer, spawn),
        Row(f"start {RANKS} ranks, first time", "s", first, peer, spawn),
        Row("import pgkit and a Layout", "ms", ours, "import megatron.core", theirs),
        Row("plan DeepSeek-V3 on 2,048 ranks", "ms", planning, "import megatron.core", theirs),
    ]


if __name__ == "__main__":
    print_table({"startup": measure()})
