"""A witness in a script that has only `mpu`, and on part of the world."""

import pytest
import torch.distributed as dist
from megatron.core import parallel_state

from pgkit import Layout, ProcessGroupCollection
from pgkit.training import get_model, get_optimizer, train_step, wrap_model
from pgkit.witness import install_witness
from tests import models
from tests.witness.runs import SHAPES, start, with_ids


@pytest.mark.ranks(2)
def test_a_script_that_only_initialised_mpu_finds_a_dropped_microbatch():
    parallel_state.initialize_model_parallel(pipeline_model_parallel_size=2)
    chunks = get_model(models.provider(models.tiny_config(Layout(pp=2))), wrap_with_ddp=False)
    witness = install_witness(chunks, 8)
    model = wrap_model(chunks)
    optimizer = get_optimizer(model, {"lr": 1e-3})
    ids = witness.allocate(8, optimizer=optimizer)
    train_step(model, optimizer, with_ids(models.global_batch(0, SHAPES), ids)[:3])
    assert witness.audit().missing == [6, 7]


@pytest.mark.ranks(3)
def test_part_of_the_world_with_experts_on_one_stage_finds_a_dropped_microbatch():
    if dist.get_rank() == 0:
        return
    with ProcessGroupCollection.create(Layout(pp=2, ranks=[2, 1])) as groups:
        run = start(groups, **models.MOE | {"num_layers": 2, "moe_layer_freq": [0, 1]})
        _, batch = run.batch(0)
        run.step(batch[1:])
        assert run.witness.audit().missing == [0, 1]
