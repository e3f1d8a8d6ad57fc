"""The time of a training step with a witness, beside the same step without one."""

import itertools
import statistics
import time

import torch
import torch.distributed as dist
from megatron.core.models.gpt import GPTModel
from megatron.core.transformer import TransformerConfig

from benchmarks.table import Row, print_table
from pgkit import Layout, ProcessGroupCollection
from pgkit.testing import run_ranks
from pgkit.training import get_model, get_optimizer, gpt_layer_spec, train_step, wrap_model
from pgkit.witness import install_witness

CAPACITIES = (4096, 65536)
VOCAB, SEQUENCE, MICROBATCHES = 1024, 256, 4
WARM_UP, PAIRS = 2, 20
LAYOUTS = {"DP 2": Layout(2), "PP 2": Layout(2, pp=2), "TP 2": Layout(2, tp=2)}


def make_step(groups, capacity):
    layout = groups.layout
    config = TransformerConfig(
        num_layers=4,
        hidden_size=256,
        num_attention_heads=8,
        hidden_dropout=0.0,
        attention_dropout=0.0,
        pipeline_dtype=torch.float32,
        tensor_model_parallel_size=layout.tp,
        pipeline_model_parallel_size=layout.pp,
        sequence_parallel=layout.tp > 1,
    )

    def provide(**stage):
        return GPTModel(config, gpt_layer_spec(config), VOCAB, SEQUENCE, **stage)

    chunks = get_model(provide, wrap_with_ddp=False, groups=groups)
    witness = install_witness(chunks, capacity) if capacity else None
    model = wrap_model(chunks)
    optimizer = get_optimizer(model, {"lr": 1e-4})
    generator = torch.Generator().manual_seed(0)
    rows = torch.randint(VOCAB, (MICROBATCHES, 1, SEQUENCE + 1), generator=generator)

    def step():
        batch = [{"input_ids": row[:, :-1], "labels": row[:, 1:]} for row in rows]
        if witness:
            ids = witness.allocate(MICROBATCHES, optimizer=optimizer)
            for microbatch, own in zip(batch, ids, strict=True):
                microbatch["witness_ids"] = torch.full((1, SEQUENCE), own)
        train_step(model, optimizer, batch[groups.dp.rank() :: groups.dp.size()])

    return step, witness


def milliseconds(action):
    dist.barrier()
    start = time.perf_counter()
    action()
    dist.barrier()
    return 1000 * (time.perf_counter() - start)


def time_steps(layout, capacity):
    """The two models take turns, and turns at going first, so that drift hits both alike."""
    with ProcessGroupCollection.create(layout) as groups:
        plain, _ = make_step(groups, None)
        witnessed, witness = make_step(groups, capacity)
        pairs = []
        for turn in range(WARM_UP + PAIRS):
            order = (plain, witnessed) if turn % 2 else (witnessed, plain)
            pairs.append({step: milliseconds(step) for step in order})
        assert witness.audit().ok
    return [(pair[witnessed], pair[plain]) for pair in pairs[WARM_UP:]]


def measure() -> list[Row]:
    rows = []
    for capacity, (name, layout) in itertools.product(CAPACITIES, LAYOUTS.items()):
        pairs = run_ranks(time_steps, layout.world_size, layout, capacity)[0]
        plain = statistics.median(without for _, without in pairs)
        witnessed = plain + statistics.median(with_it - without for with_it, without in pairs)
        what = f"step with a witness of {capacity:,}, {name}"
        rows.append(Row(what, "ms", witnessed, "no witness", plain))
    return rows


if __name__ == "__main__":
    print_table({"witness": measure()})
