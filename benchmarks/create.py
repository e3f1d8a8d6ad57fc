"""One rank's time to create its groups in a large world, on torch's fake backend."""

import gc
import time

import torch.distributed as dist
from megatron.core import parallel_state as mpu
from torch.testing._internal.distributed.fake_pg import FakeStore

from benchmarks._creators import CREATORS, PEERS, check_same_groups
from benchmarks.table import Row, print_table
from pgkit import Layout

SIZES = {"tp": 8, "cp": 2, "pp": 8, "ep": 8}
ROUNDS = {1024: 7, 16_384: 5, 131_072: 1}


def milliseconds(name: str, layout: Layout, world_size: int) -> float:
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=world_size)
    gc.collect()
    start = time.perf_counter()
    groups = CREATORS[name](layout)
    elapsed = time.perf_counter() - start
    check_same_groups(groups, layout)
    mpu.destroy_model_parallel()
    dist.destroy_process_group()
    return elapsed * 1e3


def measure() -> list[Row]:
    gc.freeze()  # or a full collection, over all of torch's objects, lands on whoever is running
    rows = []
    for world_size, rounds in ROUNDS.items():
        layout = Layout(world_size, **SIZES)
        runs = [{n: milliseconds(n, layout, world_size) for n in CREATORS} for _ in range(rounds)]
        best = {name: min(run[name] for run in runs) for name in CREATORS}
        what = f"create, {world_size:,} ranks"
        rows += [Row(what, "ms", best["pgkit"], n, best[n]) for n in PEERS]

    layout = Layout(1024, **SIZES)
    runs = [[milliseconds("pgkit", layout, world) for world in (131_072, 1024)] for _ in range(7)]
    large, small = map(min, zip(*runs, strict=True))
    what = "create, 1,024 of 131,072 ranks"
    return [*rows, Row(what, "ms", large, "pgkit in a world of 1,024", small)]


if __name__ == "__main__":
    print_table({"create": measure()})
