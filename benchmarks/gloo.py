"""What creating the groups costs each of eight real gloo ranks."""

import statistics
import time

import psutil
import torch.distributed as dist
from torch.distributed.distributed_c10d import _world

from benchmarks._creators import CREATORS, PEERS, check_same_groups
from benchmarks.table import Row, print_table
from pgkit import Layout
from pgkit.testing import run_ranks

LAYOUT = Layout(8, tp=2, pp=2, ep=2)
ROUNDS = 7
UNITS = {"time": "ms", "communicators": "", "threads": "", "descriptors": ""}


def held() -> dict[str, int]:
    process = psutil.Process()
    return {
        "communicators": sum(dist.get_backend(group) == "gloo" for group in _world.pg_map),
        "threads": process.num_threads(),
        "descriptors": process.num_fds(),
    }


def cost(name: str) -> dict[str, float]:
    before = held()
    dist.barrier()
    start = time.perf_counter()
    groups = CREATORS[name](LAYOUT)
    elapsed = time.perf_counter() - start
    dist.barrier()
    check_same_groups(groups, LAYOUT)
    return {"time": elapsed * 1e3} | {key: count - before[key] for key, count in held().items()}


def measure() -> list[Row]:
    runs = {name: [] for name in CREATORS}
    for _ in range(ROUNDS):
        for name in CREATORS:
            runs[name].append(run_ranks(cost, LAYOUT.world_size, name))

    def worst_rank(name: str, key: str) -> float:
        return statistics.median(max(rank[key] for rank in run) for run in runs[name])

    return [
        Row(f"8 ranks: {key}", unit, ours, peer, worst_rank(peer, key))
        for key, unit in UNITS.items()
        for ours in [worst_rank("pgkit", key)]
        for peer in PEERS
    ]


if __name__ == "__main__":
    print_table({"gloo": measure()})
