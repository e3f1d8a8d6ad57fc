"""A training step on explicit groups, beside the same Megatron step on `mpu`'s globals."""

import contextlib
import math
import statistics
import time
from collections.abc import Callable

import torch
import torch.distributed as dist
from megatron.core import parallel_state as mpu
from megatron.core.distributed import (
    DistributedDataParallel,
    DistributedDataParallelConfig,
    finalize_model_grads,
)
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
from megatron.core.pipeline_parallel.schedules import forward_backward_no_pipelining
from megatron.core.tensor_parallel import model_parallel_cuda_manual_seed
from megatron.core.transformer import TransformerConfig

from benchmarks.table import Row, print_table
from pgkit import Layout, ProcessGroupCollection
from pgkit.emulation import cpu
from pgkit.testing import run_ranks

LAYOUT = Layout(2, tp=2)
VOCAB, BATCH, SEQUENCE, MICROBATCHES = 512, 2, 64, 2
WARM_UP, SECONDS = 3, 30


def build(groups: ProcessGroupCollection | None) -> Callable[[], float]:
    """Stock Megatron's training step. Without `groups` it finds them in its globals."""
    torch.manual_seed(1)
    model_parallel_cuda_manual_seed(1)
    config = TransformerConfig(
        num_layers=4,
        hidden_size=128,
        num_attention_heads=4,
        tensor_model_parallel_size=LAYOUT.tp,
        hidden_dropout=0.0,
        attention_dropout=0.0,
        finalize_model_grads_func=finalize_model_grads,
    )
    gpt = GPTModel(config, get_gpt_layer_local_spec(), VOCAB, SEQUENCE, pg_collection=groups)
    ddp_config = DistributedDataParallelConfig()
    model = DistributedDataParallel(config, ddp_config, gpt, pg_collection=groups)
    optimizer = get_megatron_optimizer(
        OptimizerConfig(lr=1e-4), [model], use_gloo_process_groups=False, pg_collection=groups
    )
    tokens = torch.randint(VOCAB, (BATCH, SEQUENCE + 1), generator=torch.Generator().manual_seed(0))
    positions = torch.arange(SEQUENCE).expand(BATCH, -1)
    future = torch.ones(1, 1, SEQUENCE, SEQUENCE, dtype=torch.bool).triu(1)

    def forward(_, model):
        losses = model(tokens[:, :-1], positions, future, labels=tokens[:, 1:])
        return losses, lambda losses: (losses.mean(), losses.mean().item())

    def step() -> float:
        model.zero_grad_buffer()
        optimizer.zero_grad()
        losses = forward_backward_no_pipelining(
            forward_step_func=forward,
            data_iterator=None,
            model=model,
            num_microbatches=MICROBATCHES,
            seq_length=SEQUENCE,
            micro_batch_size=BATCH,
            pg_collection=groups,
        )
        optimizer.step()
        return losses[0]

    return step


@contextlib.contextmanager
def cuda_calls_on_the_cpu():
    """All that stock Megatron gets from pgkit here: without it, it cannot run on a CPU."""
    cpu.switch(True)
    yield
    cpu.switch(False)


def timed(step: Callable[[], float]) -> tuple[float, float]:
    dist.barrier()
    start = time.perf_counter()
    loss = step()
    return (time.perf_counter() - start) * 1e3, loss


def all_past(end: float) -> bool:
    past = torch.tensor(int(time.monotonic() > end))
    dist.all_reduce(past, dist.ReduceOp.MIN)
    return bool(past)


def on_a_rank() -> Row:
    mpu.initialize_model_parallel(LAYOUT.tp)
    groups = ProcessGroupCollection.create(LAYOUT)
    groups.rng.seed(1)
    with cuda_calls_on_the_cpu():
        on_globals = build(None)
    with groups.activate():
        on_groups = build(groups)

    def activated() -> float:
        with groups.activate():
            return on_groups()

    def theirs() -> tuple[float, float]:
        with cuda_calls_on_the_cpu():
            return timed(on_globals)

    pairs, end = [], time.monotonic() + SECONDS
    while len(pairs) <= WARM_UP or not all_past(end):
        if len(pairs) % 2:
            (ours, our_loss), (peer, peer_loss) = timed(activated), theirs()
        else:
            (peer, peer_loss), (ours, our_loss) = theirs(), timed(activated)
        assert math.isclose(our_loss, peer_loss, rel_tol=1e-6), "the two do different work"
        pairs.append((ours, peer))
    ours, peer = map(statistics.median, zip(*pairs[WARM_UP:], strict=True))
    return Row("training step, TP 2", "ms", ours, "the same Megatron on mpu", peer)


def measure() -> list[Row]:
    return run_ranks(on_a_rank, LAYOUT.world_size, timeout=300)[:1]


if __name__ == "__main__":
    print_table({"step": measure()})
