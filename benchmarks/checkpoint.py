"""Save and load 1 GiB over four ranks, beside Megatron's `dist_checkpointing` and a plain write."""

import os
import re
import shutil
import statistics
import tempfile
import time
import warnings
from collections import defaultdict
from pathlib import Path

import torch
import torch.distributed as dist
from megatron.core import dist_checkpointing
from megatron.core.dist_checkpointing import ShardedTensor

from benchmarks.table import Row, print_table
from pgkit import Layout, ProcessGroupCollection
from pgkit.checkpoint import load_checkpoint, save_checkpoint
from pgkit.testing import run_ranks

RANKS, ROUNDS = 4, 3
COPIES = 3  # in each round, since a copy's time is mostly page faults, which vary fivefold
TENSORS, SHAPE = 32, (1024, 2048)  # a rank's: 256 MiB of fp32
MIB = 1 << 20


def sharded(tensors):
    place = (0, dist.get_rank(), RANKS)
    return {key: ShardedTensor.from_rank_offsets(key, t, place) for key, t in tensors.items()}


def resident(field):
    return int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1]) * 1024


def plain_write(folder, tensors):
    with (folder / str(dist.get_rank())).open("wb") as file:
        for tensor in tensors.values():
            file.write(tensor.numpy().data)
        file.flush()
        os.fsync(file.fileno())


def evict(folder):
    for path in folder.rglob("*.distcp"):
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def on_rank(root):
    warnings.simplefilter("ignore")
    seconds, memory = defaultdict(list), defaultdict(int)

    def timed(name, call, *args, **kwargs):
        Path("/proc/self/clear_refs").write_text("5")  # resets the peak
        before = resident("VmRSS")
        dist.barrier()
        start = time.perf_counter()
        result = call(*args, **kwargs)
        seconds[name].append(time.perf_counter() - start)
        memory[name] = max(memory[name], resident("VmHWM") - before)
        dist.barrier()
        return result

    def fresh(name):
        dist.barrier()
        if dist.get_rank() == 0:
            for old in root.iterdir():
                shutil.rmtree(old)
            (root / name).mkdir()
            os.sync()
        dist.barrier()
        return root / name

    def loads(name, folder, load):
        evict(folder)
        for cache in ("cold", "warm"):
            for tensor in targets.values():
                tensor.zero_()
            timed(f"{name} load {cache}", load, sharded(targets))
            assert all(targets[key].equal(tensor) for key, tensor in tensors.items())

    torch.manual_seed(dist.get_rank())
    tensors = {f"weight{index}": torch.rand(SHAPE) for index in range(TENSORS)}
    targets = {key: torch.zeros(SHAPE) for key in tensors}
    with ProcessGroupCollection.create(Layout(RANKS)) as groups, groups.activate():
        # Not timed: Megatron starts a helper process on first use, and pgkit makes a group.
        dist_checkpointing.save(sharded({"small": torch.ones(1)}), str(fresh("first")))
        save_checkpoint(fresh("first"), 1, sharded({"small": torch.ones(1)}))
        for _ in range(ROUNDS):
            timed("plain write", plain_write, fresh("plain"), tensors)

            ours = fresh("pgkit")
            timed("pgkit save", save_checkpoint, ours, 1, sharded(tensors))
            loads("pgkit", ours, lambda state, ours=ours: load_checkpoint(ours, state))
            for _ in range(COPIES):
                timed("plain copy", lambda: [tensor.clone() for tensor in tensors.values()])
                at, state = fresh("pgkit"), sharded(tensors)
                timed("background", save_checkpoint, at, 1, state, async_save=True).wait()

            stock = fresh("stock")
            timed("stock save", dist_checkpointing.save, sharded(tensors), str(stock))
            loads("stock", stock, lambda state, at=str(stock): dist_checkpointing.load(state, at))
    return dict(seconds), dict(memory)


def measure() -> list[Row]:
    with tempfile.TemporaryDirectory() as root:
        results = run_ranks(on_rank, RANKS, Path(root), timeout=300)

    def time_of(name):
        """The median over rounds of the slowest rank's time."""
        rounds = zip(*(seconds[name] for seconds, _ in results), strict=True)
        return statistics.median(map(max, rounds))

    def timing(what, ours, peer_name, peer):
        return Row(what, "s", time_of(ours), peer_name, time_of(peer))

    def peak(what, name):
        extra = max(1, round(max(memory[name] for _, memory in results) / MIB))  # whole MiB
        return Row(what, "MiB", extra, "the rank's shard", TENSORS * SHAPE[0] * SHAPE[1] * 4 / MIB)

    stock = "dist_checkpointing"
    return [
        timing("save 1 GiB", "pgkit save", stock, "stock save"),
        timing("save 1 GiB", "pgkit save", "plain synced write", "plain write"),
        timing("load 1 GiB from disk", "pgkit load cold", stock, "stock load cold"),
        timing("load 1 GiB from the page cache", "pgkit load warm", stock, "stock load warm"),
        timing("background save, blocking", "background", "plain copy", "plain copy"),
        peak("save, extra memory", "pgkit save"),
        peak("load, extra memory", "pgkit load cold"),
        peak("background save, extra memory", "background"),
    ]


if __name__ == "__main__":
    print_table({"checkpoint": measure()})
