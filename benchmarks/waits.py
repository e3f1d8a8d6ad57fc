"""How often the host waits for a simulated GPU in a step, beside stock Megatron's loop."""

from collections import Counter
from collections.abc import Callable

import attrs
import torch
import torch.distributed as dist
from megatron.core.distributed import finalize_model_grads
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
from megatron.core.pipeline_parallel import get_forward_backward_func
from megatron.core.pipeline_parallel.p2p_communication import P2PCommunicator

from benchmarks.table import Row, print_table
from pgkit import Layout, ProcessGroupCollection, training
from pgkit.testing import run_ranks
from pgkit.training.fast_paths.fewer_calls import clipping_at_once
from pgkit.witness import install_witness
from tests.models import BF16, MOE, VOCAB, provider, tiny_config
from tests.simulated_gpu import session
from tests.simulated_gpu.records import host_waits
from tests.witness.runs import FP16

ROWS, LENGTH = 2, 16
MICROBATCHES = (2, 4)
SETTINGS = {"lr": 1e-3, "initial_loss_scale": 64}  # an overflow would cut the step short


@attrs.frozen
class Case:
    """The fields from `packed` on say what pgkit's side alone is asked to do."""

    name: str
    layout: Layout
    fields: dict[str, object] = attrs.Factory(dict)
    distributed_optimizer: bool = False
    packed: bool = False
    on_gpu: bool = False
    metrics: bool = False
    witness: bool = False


CASES = [
    Case("one rank", Layout(1)),
    Case("DP 2, bf16, distributed optimizer", Layout(2), BF16, distributed_optimizer=True),
    Case("the same, microbatches on the GPU", Layout(2), BF16, True, on_gpu=True),
    Case("TP 2, loss_fn with metrics", Layout(2, tp=2), metrics=True),
    Case("CP 2, packed rows", Layout(2, cp=2), packed=True),
    Case("PP 2, a witness", Layout(2, pp=2), witness=True),
    Case("EP 2, packed rows", Layout(2, ep=2), MOE, packed=True),
    Case(
        "DP 2, fp16, a witness, metrics, packed rows on the GPU",
        Layout(2),
        FP16,
        distributed_optimizer=True,
        packed=True,
        on_gpu=True,
        metrics=True,
        witness=True,
    ),
]


def microbatches_of(case: Case, count: int, device: torch.device) -> list[dict[str, torch.Tensor]]:
    tokens = torch.randint(VOCAB, (ROWS, LENGTH + 1), generator=torch.Generator().manual_seed(0))
    microbatch = {"input_ids": tokens[:, :-1], "labels": tokens[:, 1:]}
    if case.packed:
        microbatch["cu_seqlens"] = torch.tensor([0, 5, LENGTH, ROWS * LENGTH])
        microbatch["attention_mask"] = torch.arange(LENGTH).expand(ROWS, -1) < LENGTH - 3
    if case.metrics:
        microbatch["advantages"] = torch.ones(ROWS, LENGTH)
    if case.witness:
        microbatch["witness_ids"] = torch.arange(ROWS)[:, None].expand(-1, LENGTH)
    return [{key: value.to(device) for key, value in microbatch.items()}] * count


def weighed_loss(log_probs: torch.Tensor, microbatch: dict[str, torch.Tensor]):
    metrics = {"per token": log_probs.exp(), "tensor": log_probs.max(), "number": 1.0}
    return -log_probs * microbatch["advantages"], metrics


def model_of(case: Case, groups: ProcessGroupCollection, *, witness: bool = False):
    groups.rng.seed(1)
    config = tiny_config(case.layout, finalize_model_grads_func=finalize_model_grads, **case.fields)
    model = training.get_model(provider(config), wrap_with_ddp=False, groups=groups)
    if witness:
        install_witness(model, ROWS)
    return training.wrap_model(
        model, ddp_config={"use_distributed_optimizer": case.distributed_optimizer}
    )


def pgkits_step(case: Case, groups: ProcessGroupCollection) -> Callable[[list], object]:
    model = model_of(case, groups, witness=case.witness)
    optimizer = training.get_optimizer(model, SETTINGS)
    loss_fn = weighed_loss if case.metrics else None

    def step(microbatches: list) -> None:
        assert not training.train_step(model, optimizer, microbatches, loss_fn=loss_fn).skipped

    return step


def stock_step(case: Case, groups: ProcessGroupCollection) -> Callable[[list], object]:
    """The leanest loop that gives every rank the loss and the norm, on plain rows on the GPU."""
    model, layout = model_of(case, groups), case.layout
    precision = {name: getattr(model[0].config, name) for name in ("fp16", "bf16", "params_dtype")}
    config = OptimizerConfig(
        use_distributed_optimizer=case.distributed_optimizer, **SETTINGS, **precision
    )
    with groups.activate():
        optimizer = get_megatron_optimizer(
            config, model, use_gloo_process_groups=False, pg_collection=groups
        )
    model[0].config.grad_scale_func = optimizer.scale_loss

    def forward(microbatches, chunk):
        own = {key: value[:, :: layout.cp] for key, value in next(microbatches).items()}
        losses = chunk(own["input_ids"], None, None, labels=own["labels"])
        return losses, lambda losses: (losses.mean(), losses.detach().mean())

    def step(microbatches: list) -> float:
        # Without Transformer Engine, Megatron's clipping would wait once for each parameter.
        with groups.activate(), clipping_at_once():
            model[0].zero_grad_buffer()
            optimizer.zero_grad()
            losses = get_forward_backward_func(pp_size=layout.pp, vp_size=None)(
                forward_step_func=forward,
                data_iterator=iter(microbatches),
                model=model,
                num_microbatches=len(microbatches),
                seq_length=LENGTH,
                micro_batch_size=ROWS,
                p2p_communicator=P2PCommunicator(groups.pp, model[0].config),
                pg_collection=groups,
            )
            applied, _, _ = optimizer.step()
        assert applied
        dist.all_reduce(loss := sum(losses, torch.zeros((), device=groups.device)))
        return loss.item()

    return step


def waits_in(step: Callable[[list], object], batches: list[list]) -> list[Counter]:
    """For each batch, by line and reason. A first step, which sets things up, is not counted."""
    step(batches[0])
    found = []
    for microbatches in batches:
        with host_waits() as waits:
            step(microbatches)
        found.append(waits)
    return found


def count(case: Case, sizes: tuple[int, ...]) -> list[tuple[Counter, Counter]]:
    """On a rank: pgkit's waits and Megatron's, with each of these numbers of microbatches."""
    with ProcessGroupCollection.create(case.layout) as groups:
        given_on = groups.device if case.on_gpu else torch.device("cpu")
        own = [microbatches_of(case, size, given_on) for size in sizes]
        plain = [microbatches_of(Case("", case.layout), size, groups.device) for size in sizes]
        ours = waits_in(pgkits_step(case, groups), own)
        return list(zip(ours, waits_in(stock_step(case, groups), plain), strict=True))


def count_each(cases: list[Case]) -> list[list[tuple[Counter, Counter]]]:
    return [count(case, MICROBATCHES) for case in cases]


def measure() -> list[Row]:
    session.begin()
    rows = []
    for world_size in (1, 2):
        cases = [case for case in CASES if case.layout.world_size == world_size]
        ranks = run_ranks(count_each, world_size, cases, backend="nccl", timeout=900)
        for case, *counts in zip(cases, *ranks, strict=True):
            for size, *by_rank in zip(MICROBATCHES, *counts, strict=True):
                totals = [(ours.total(), theirs.total()) for ours, theirs in by_rank]
                ours, theirs = max(totals, key=lambda both: both[0] - both[1])
                what = f"simulated GPU: {case.name}, {size} microbatches"
                rows.append(Row(what, "waits", ours, "stock Megatron's loop", theirs))
    return rows


if __name__ == "__main__":
    print_table({"waits": measure()})
