"""Training with a witness is training without one."""

import pytest
import torch

from pgkit import Layout, ProcessGroupCollection
from pgkit.models.record import sync_params
from pgkit.tensors.model import model_shards
from pgkit.testing import run_ranks
from tests import models
from tests.witness.runs import FP16, SHAPES, WHOLE_OPTIMIZER, start

RECOMPUTE = {
    "recompute_granularity": "full",
    "recompute_method": "uniform",
    "recompute_num_layers": 1,
}
# The gradient norm is above this, so anything that got into the norm would change the weights.
CLIPPED = {"clip_grad": 0.1, "weight_decay": 0.1, "initial_loss_scale": 1024}


def freeze_embedding(chunk):
    if chunk.module.pre_process:
        chunk.module.embedding.requires_grad_(False)


def train(groups, capacity, options):
    run = start(groups, capacity=capacity, **{"optimizer": CLIPPED} | options)
    results, trained = [], []
    for step in range(2):
        ids, batch = run.batch(step) if capacity else ([], models.global_batch(step, SHAPES))
        results.append(run.step(batch))
        trained += ids
    assert all(result.grad_norm > CLIPPED["clip_grad"] for result in results)
    if capacity:
        assert trained == list(range(16))
        assert run.witness.audit(trained).ok
    with groups.activate():
        sync_params(run.model)
    shards = model_shards(run.model, groups)
    return {
        "losses": torch.tensor([result.loss for result in results], dtype=torch.float64),
        "norms": torch.tensor([result.grad_norm for result in results], dtype=torch.float64),
        **{(s.key, s.box): s.tensor for s in shards if not s.key.startswith("witness.")},
    }


def compare(layout, options, tolerance):
    with ProcessGroupCollection.create(layout) as groups:
        plain, witnessed = train(groups, None, options), train(groups, 41, options)
    torch.testing.assert_close(witnessed, plain, rtol=tolerance, atol=tolerance)


newest = pytest.mark.newest
BIT_FOR_BIT = {
    "tp": (Layout(2, tp=2), {"sequence_parallel": False}),
    "sp-dropout-recompute": (Layout(2, tp=2), models.DROPOUT | RECOMPUTE),
    "pp-tied-fp16": (Layout(2, pp=2), FP16 | {"tied": True}),
    "vpp-bf16-frozen": (Layout(2, pp=2, vpp=2), models.BF16 | {"prepare": freeze_embedding}),
    "cp-whole-optimizer": (Layout(2, cp=2), {"ddp": WHOLE_OPTIMIZER}),
    "ep-whole-optimizer-bf16": (
        Layout(2, ep=2),
        models.MOE | models.BF16 | {"ddp": WHOLE_OPTIMIZER},
    ),
}
SHARDS_MOVE = {
    "dp-bf16-overlap": (Layout(2), models.BF16 | {"ddp": models.OVERLAP}),
    "sp-cp": (Layout(4, tp=2, cp=2), {}),
    "vpp-ep-overlap": (Layout(4, pp=2, vpp=2, ep=2), models.MOE | {"ddp": models.OVERLAP}),
}


@pytest.mark.parametrize(
    "case", [pytest.param(name, marks=[newest] * ("bf16" in name)) for name in BIT_FOR_BIT]
)
def test_losses_norms_and_weights_are_the_same_bit_for_bit(case):
    layout, options = BIT_FOR_BIT[case]
    run_ranks(compare, layout.world_size, layout, options, 0.0)


@pytest.mark.parametrize(
    "case", [pytest.param(name, marks=[newest] * ("overlap" in name)) for name in SHARDS_MOVE]
)
@pytest.mark.slow
def test_they_are_within_1e_6_where_the_optimizers_shard_boundaries_move(case):
    layout, options = SHARDS_MOVE[case]
    run_ranks(compare, layout.world_size, layout, options, 1e-6)


@pytest.mark.cuda
def test_on_a_gpu():
    run_ranks(compare, 1, Layout(1), models.BF16, 1e-6, backend="nccl")
