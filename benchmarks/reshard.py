"""`Resharder` beside gather-then-slice and Megatron's own resharding, on four gloo ranks."""

import itertools
import os
import statistics
import time
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path

import torch
import torch.distributed as dist
from megatron.core.models.gpt import GPTModel
from megatron.core.resharding.copy_services.gloo_copy_service import GlooCopyService
from megatron.core.resharding.refit import swap_model_weights

from benchmarks.table import Row, print_table
from pgkit import Layout, ProcessGroupCollection
from pgkit.reshard import Resharder
from pgkit.tensors.box import Box
from pgkit.tensors.model import model_shards
from pgkit.testing import run_ranks
from pgkit.training import convert_config, get_model, gpt_layer_spec, gpt_model_kwargs

LLAMA = {  # 107M parameters, 204 MiB in bf16
    "model_type": "llama",
    "num_hidden_layers": 6,
    "hidden_size": 1024,
    "intermediate_size": 4032,
    "num_attention_heads": 16,
    "num_key_value_heads": 4,
    "vocab_size": 8192,
}
MOVES = {
    "TP 2, DP 2 to TP 4": (Layout(4, tp=2), Layout(4, tp=4)),
    "TP 2, PP 2 to TP 4": (Layout(4, tp=2, pp=2), Layout(4, tp=4)),
    "TP 4 to TP 2, PP 2": (Layout(4, tp=4), Layout(4, tp=2, pp=2)),
}
BUCKET_BYTES = 4 * 2**20
REPEATS = 7
PGKIT, GATHER, MEGATRON = "pgkit", "gather-then-slice", "Megatron's"
MIB = 2**20


def build(groups: ProcessGroupCollection) -> list:
    # Initialisation stays on: Megatron 0.16 marks a gated weight's stride only as it initialises.
    config = convert_config(LLAMA, {"param_dtype": "bf16"}, groups=groups)

    def provide(**chunk):
        return GPTModel(config, gpt_layer_spec(config), **gpt_model_kwargs(LLAMA), **chunk)

    return get_model(provide, wrap_with_ddp=False, groups=groups)


def by_weight(shards) -> dict:
    """A layer's weight is a key and a place on the stacked axes."""
    weights = defaultdict(list)
    for shard in shards:
        weights[shard.key, shard.box.offset[: shard.stacked_axes]].append(shard)
    return weights


def gather_then_slice(held, needed, groups: ProcessGroupCollection) -> Callable[[], None]:
    """Weight by weight: broadcast over PP, all-gather over TP, join, and copy out one's slice."""
    own, wanted = by_weight(held), by_weight(needed)
    forms = {}
    for name, (shard, *others) in own.items():
        whole = shard.global_shape[shard.stacked_axes :]
        cut = [axis for axis, size in enumerate(shard.owner.shape) if size != whole[axis]]
        forms[name] = shard.owner.shape, cut, 1 + len(others)
    stages = [None] * groups.pp.size()
    dist.all_gather_object(stages, forms, groups.pp)

    def run() -> None:
        for stage, weights in enumerate(stages):
            for name, (shape, cut, halves) in weights.items():
                mine = name in own
                part = own[name][0].owner.data if mine else torch.empty(shape, dtype=torch.bfloat16)
                if len(stages) > 1:
                    dist.broadcast(part, group=groups.pp, group_src=stage)
                full = part
                if cut:
                    parts = [torch.empty_like(part) for _ in range(groups.tp.size())]
                    dist.all_gather(parts, part, groups.tp)
                    gates_then_ups = zip(*(one.chunk(halves) for one in parts), strict=True)
                    full = torch.cat([*itertools.chain(*gates_then_ups)], cut[0])
                for shard in wanted.get(name, ()):
                    index = shard.box.slices_in(Box.whole(shard.global_shape))
                    shard.tensor.copy_(full[index[shard.stacked_axes :]])

    return run


def fill(shards) -> None:
    """Give each element a value that depends on where it lies in the whole model."""
    for shard in shards:
        shard.tensor.copy_(pattern(shard))


def pattern(shard) -> torch.Tensor:
    total = torch.tensor(1 + len(shard.key), dtype=torch.int16)
    for axis, (start, length) in enumerate(zip(shard.box.offset, shard.box.shape, strict=True)):
        steps = torch.arange(start, start + length) * (2 * axis + 1) % 83
        total = total[..., None] + steps.to(torch.int16)
    return total.to(shard.tensor.dtype)


def least_bytes(held, needed) -> int:
    """What this rank needs and does not have."""
    pairs = ((a, b) for a in held for b in needed if a.key == b.key)
    kept = sum(shared.numel for a, b in pairs if (shared := a.box.intersect(b.box)))
    return 2 * (sum(shard.box.numel for shard in needed) - kept)


def written_bytes() -> int:
    """What this process has written to its sockets, as the kernel counts it."""
    fields = dict(line.split(": ") for line in Path("/proc/self/io").read_text().splitlines())
    return int(fields["wchar"])


def peak_bytes(run: Callable[[], None]) -> int:
    """The most memory that torch's allocator has handed out at one time during `run`."""
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # or the profiler logs each start and stop
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        run()
    events = sorted(profile.kineto_results.events(), key=lambda event: event.start_ns())
    changes = (event.nbytes() for event in events if event.name() == "[memory]")
    return max(itertools.accumulate(changes, initial=0))


def seconds(run: Callable[[], None]) -> float:
    dist.barrier()
    start = time.perf_counter()
    run()
    dist.barrier()
    return time.perf_counter() - start


def on_rank(source_layout: Layout, target_layout: Layout) -> dict:
    create = ProcessGroupCollection.create
    with create(source_layout) as source, create(target_layout) as target:
        trainer, rollout = build(source), build(target)
        held, needed = model_shards(trainer, source), model_shards(rollout, target)
        fill(held)
        # Megatron's service makes CUDA streams even for gloo, so it needs the CPU stand-ins.
        with Resharder(trainer, rollout, bucket_bytes=BUCKET_BYTES) as ours, source.activate():
            service = GlooCopyService()
            ways = {
                PGKIT: ours.run,
                GATHER: gather_then_slice(held, needed, source),
                MEGATRON: lambda: swap_model_weights(trainer, rollout, service),
            }
            found = {"least": least_bytes(held, needed)}
            for name, run in ways.items():
                for shard in needed:
                    shard.tensor.zero_()
                run()  # Megatron plans in its first call
                assert all(shard.tensor.equal(pattern(shard)) for shard in needed), name
                dist.barrier()
                before = written_bytes()
                found[name, "peak"] = peak_bytes(run)
                dist.barrier()
                found[name, "sent"] = written_bytes() - before
            turns = [{name: seconds(run) for name, run in ways.items()} for _ in range(REPEATS)]
    return found | {(name, "ms"): 1e3 * statistics.median(t[name] for t in turns) for name in ways}


def rows_for(move: str, ranks: list[dict]) -> list[Row]:
    def over_ranks(combine, name: str, what: str) -> float:
        return combine(rank[name, what] for rank in ranks)

    rows = []
    least = sum(rank["least"] for rank in ranks)
    for what, field, unit, scale, combine, bounds in (
        ("time", "ms", "ms", 1, max, {}),
        ("sent", "sent", "MiB", MIB, sum, {"the minimum": least}),
        ("extra memory", "peak", "MiB", MIB, max, {"two buckets": 2 * BUCKET_BYTES}),
    ):
        ours = over_ranks(combine, PGKIT, field) / scale
        peers = {peer: over_ranks(combine, peer, field) for peer in (GATHER, MEGATRON)}
        for peer, theirs in (peers | bounds).items():
            rows.append(Row(f"{move}: {what}", unit, ours, peer, theirs / scale))
    return rows


def measure() -> list[Row]:
    return [
        row
        for move, sides in MOVES.items()
        for row in rows_for(move, run_ranks(on_rank, 4, *sides))
    ]


if __name__ == "__main__":
    print_table({"reshard": measure()})
