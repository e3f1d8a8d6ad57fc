"""`WeightSender` beside gather-then-broadcast: four senders, and two receivers at TP 2."""

import os
import statistics
from collections.abc import Callable

import torch
import torch.distributed as dist

from benchmarks.reshard import BUCKET_BYTES, MIB, REPEATS, build, peak_bytes, seconds, written_bytes
from benchmarks.table import Row, print_table
from pgkit import Layout, ProcessGroupCollection, hf
from pgkit.rollout import WeightReceiver, WeightSender
from pgkit.tensors.box import Box
from pgkit.testing import run_ranks

SENDERS, RECEIVERS = 4, 2
LAYOUTS = {
    "TP 2, PP 2": Layout(4, tp=2, pp=2),
    "TP 4": Layout(4, tp=4),
    "TP 2, DP 2": Layout(4, tp=2),
}
PGKIT, GATHER = "pgkit", "gather-then-broadcast"
Ways = dict[str, Callable[[], object]]


def slice_of(name: str, shape: tuple[int, ...], index: int) -> Box:
    """As vLLM splits a Llama over TP."""
    axis = None if len(shape) == 1 else int(name.endswith(("o_proj.weight", "down_proj.weight")))
    own = tuple(size // RECEIVERS if at == axis else size for at, size in enumerate(shape))
    return Box(tuple(index * size * (at == axis) for at, size in enumerate(own)), own)


def as_sender(layout: Layout, store: dist.Store, rollout: dist.ProcessGroup) -> Ways:
    model = build(ProcessGroupCollection.create(layout))
    dist.broadcast_object_list([[(each.name, each.shape) for each in hf.weight_metadata(model)]], 0)

    def gather_then_broadcast() -> None:
        for _, whole in hf.iter_weights(model, bucket_bytes=BUCKET_BYTES):
            if dist.get_rank() == 0:
                dist.broadcast(whole, 0, rollout)

    sender = WeightSender(model, store, receivers=RECEIVERS, bucket_bytes=BUCKET_BYTES)
    return {PGKIT: sender.send, GATHER: gather_then_broadcast}


def as_receiver(store: dist.Store, rollout: dist.ProcessGroup) -> tuple[Ways, list[torch.Tensor]]:
    dist.broadcast_object_list(listed := [None], 0)
    shapes, index = dict(listed[0]), dist.get_rank() - SENDERS
    boxes = {name: slice_of(name, shape, index) for name, shape in shapes.items()}
    own = {name: torch.empty(box.shape, dtype=torch.bfloat16) for name, box in boxes.items()}

    def take_from_broadcasts() -> None:
        for name, shape in shapes.items():
            dist.broadcast(whole := torch.empty(shape, dtype=torch.bfloat16), 0, rollout)
            own[name].copy_(whole[boxes[name].slices_in(Box.whole(shape))])

    targets = {name: (own[name], box.offset) for name, box in boxes.items()}
    receiver = WeightReceiver(store, targets, index=index, count=RECEIVERS)
    return {PGKIT: receiver.receive, GATHER: take_from_broadcasts}, list(own.values())


def on_rank(layout: Layout) -> dict:
    """The six share a world for the barriers and the peer's broadcasts. pgkit uses the store."""
    store = dist.TCPStore(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]))
    rollout = dist.new_group([0, *range(SENDERS, SENDERS + RECEIVERS)])
    sends = dist.get_rank() < SENDERS
    ways, tensors = (
        (as_sender(layout, store, rollout), []) if sends else as_receiver(store, rollout)
    )
    found, results = {"lacked": sum(each.nbytes for each in tensors)}, []
    for name, run in ways.items():
        for tensor in tensors:
            tensor.fill_(torch.nan)
        run()
        results.append([tensor.clone() for tensor in tensors])
        dist.barrier()
        before = written_bytes()
        found[name, "extra memory"] = peak_bytes(run) / MIB
        dist.barrier()
        found[name, "sent"] = (written_bytes() - before) / MIB
    torch.testing.assert_close(*results, atol=0, rtol=0)
    turns = [{name: seconds(run) for name, run in ways.items()} for _ in range(REPEATS)]
    return found | {
        (name, "time"): 1e3 * statistics.median(t[name] for t in turns) for name in ways
    }


def measure() -> list[Row]:
    rows = []
    for senders, layout in LAYOUTS.items():
        ranks = run_ranks(on_rank, SENDERS + RECEIVERS, layout, timeout=600)
        lacked = sum(rank["lacked"] for rank in ranks) / MIB
        for what, unit, combine, bound in (
            ("time", "ms", max, None),
            ("sent", "MiB", sum, ("what receivers lack", lacked)),
            ("extra memory", "MiB", max, ("two buckets", 2 * BUCKET_BYTES / MIB)),
        ):
            ours, theirs = (combine(rank[way, what] for rank in ranks) for way in (PGKIT, GATHER))
            rows.append(Row(f"from {senders}: {what}", unit, ours, GATHER, theirs))
            rows += [Row(f"from {senders}: {what}", unit, ours, *bound)] if bound else []
    return rows


if __name__ == "__main__":
    print_table({"rollout": measure()})
