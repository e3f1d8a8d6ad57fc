"""On an unchanged layout, a recovery gives the weights of an undisturbed run bit for bit."""

import math
import os

import pytest
import torch
import torch.distributed as dist

from pgkit import Layout, ProcessGroupCollection, training
from pgkit.models.record import sync_params
from pgkit.recovery import ResilientTrainer
from tests import models
from tests.recovery import faults

REPLICATED = {"ddp": {"use_distributed_optimizer": False}}
BIASED = {"moe_router_enable_expert_bias": True, "moe_router_score_function": "sigmoid"}
FP16 = {"fp16": True, "params_dtype": torch.float16, "pipeline_dtype": torch.float16}
NARROW = {
    "use_precision_aware_optimizer": True,
    "exp_avg_dtype": "bf16",
    "exp_avg_sq_dtype": "fp16",
}
ON_HOST = {"optimizer_cpu_offload": True, "optimizer_offload_fraction": 0.5}


def batches(step):
    return models.global_batch(step, ((2, 8),) * 2)


def build_with(groups, optimizer=None, ddp=None, **fields):
    groups.rng.seed(7)
    provider = models.provider(models.tiny_config(groups.layout, **fields))
    model = training.get_model(provider, ddp_config=ddp, groups=groups)
    return model, training.get_optimizer(model, {"lr": 1e-3} | (optimizer or {}))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "failing", "expected"),
    [
        pytest.param(
            REPLICATED | models.BF16 | models.MOE | BIASED,
            [0, 1],
            ("replicas", 1),
            id="a router's bias is put back",
            marks=pytest.mark.newest,
        ),
        pytest.param(REPLICATED | FP16, [0, 1], ("replicas", 1), id="a loss scale is put back"),
        pytest.param(REPLICATED | models.BF16, [1], ("replicas", 2), id="one replica applied it"),
        pytest.param(models.BF16, [0, 1], ("replicas", 1), id="all of a distributed optimizer"),
        pytest.param(models.BF16 | {"optimizer": NARROW}, [0, 1], ("replicas", 1), id="narrow"),
        pytest.param(models.BF16 | {"optimizer": ON_HOST}, [0, 1], ("replicas", 1), id="on host"),
        pytest.param({"ddp": models.OVERLAP}, [0, 1], ("start", 0), id="overlapped gathers"),
    ],
)
@pytest.mark.ranks(2)
def test_a_link_fails_just_before_the_update(options, failing, expected):
    layout, fuse = Layout(2), [dist.get_rank() in failing]

    def build(groups):
        model, optimizer = build_with(groups, **options)
        prepare = optimizer.prepare_grads

        def prepare_and_fail():
            overflowed = prepare()
            if trainer.iteration == 1 and fuse and fuse.pop():
                dist.barrier() if len(failing) == 2 else dist.recv(torch.zeros(1), 0)
                raise dist.DistBackendError("link down")
            return overflowed

        optimizer.prepare_grads = prepare_and_fail
        return model, optimizer

    def after_step(step, result):
        steps.append(step)
        if failing == [1] and steps == [0, 1] and dist.get_rank() == 0:
            dist.send(torch.zeros(1), 1)  # rank 1 fails only once this rank has applied the step

    steps = []
    with ResilientTrainer(layout, build) as trainer:
        trainer.train(batches, 3, after_step=after_step)
        assert [(each.source, each.iteration) for each in trainer.recoveries] == [expected]
        with trainer.groups.activate():
            sync_params(trainer.model)
        recovered = models.full_weights(trainer.model, trainer.groups)
        scale = trainer.optimizer.get_loss_scale()
    with ProcessGroupCollection.create(layout) as groups, groups.activate():
        model, optimizer = build_with(groups, **options)
        models.train(model, optimizer, groups, range(3), batches)
        sync_params(model)
        torch.testing.assert_close(recovered, models.full_weights(model, groups), rtol=0, atol=0)
        assert scale == optimizer.get_loss_scale()
    assert set(steps) == {0, 1, 2}


@pytest.mark.ranks(2)
@pytest.mark.slow
def test_a_link_fails_between_the_calls_of_one_step():
    layout, seen = Layout(2), []

    def calls(step):
        return [batches(2 * step), batches(2 * step + 1)]

    def loss_fn(values, microbatch):
        return -values.log_probs - 0.1 * values.entropy

    def build(groups):
        model, optimizer = models.build(groups, **REPLICATED)

        def fail_once(*_):
            seen.append(trainer.iteration)
            if seen == [0, 0, 1, 1]:
                dist.barrier()
                raise dist.DistBackendError("link down")

        training.register_pre_decoder_hook(model, fail_once)
        return model, optimizer

    options = {"loss_fn": loss_fn, "entropy": True, "temperature": 0.7, "reduction": "sum"}
    with ResilientTrainer(layout, build) as trainer:
        trainer.train(calls, 3, **options)
        assert [(each.source, each.iteration) for each in trainer.recoveries] == [("replicas", 1)]
        recovered = models.full_weights(trainer.model, trainer.groups)
    with ProcessGroupCollection.create(layout) as groups:
        model, optimizer = models.build(groups, **REPLICATED)
        for step in range(3):
            for call in calls(step):
                training.forward_backward(
                    model, optimizer, models.own_share(call, groups), **options
                )
            training.optimizer_step(model, optimizer)
        torch.testing.assert_close(recovered, models.full_weights(model, groups), rtol=0, atol=0)


@pytest.mark.ranks(1)
def test_a_scheduler_that_build_has_advanced_is_not_advanced_twice():
    fuse = [dist.DistBackendError("link down")]

    def build(groups):
        model, optimizer, scheduler, _ = faults.build(groups)
        scheduler.step(2)  # as loading an earlier run's checkpoint does
        return model, optimizer, scheduler

    def failing_once(step):
        if step == 1 and fuse:
            raise fuse.pop()
        return batches(step)

    with ResilientTrainer(Layout(1), build) as trainer:
        trainer.train(failing_once, 2)
        assert [each.source for each in trainer.recoveries] == ["replicas"]
        assert trainer.scheduler.num_steps == 4


@pytest.mark.ranks(2, expendable=[1])
def test_a_step_with_a_nan_is_skipped_once_also_if_a_rank_is_lost_after_it():
    results = {}

    def loss_fn(log_probs, microbatch):
        return -log_probs * (torch.nan if trainer.iteration == 1 else 1)

    def after_step(step, result):
        results[step] = result
        if step == 1:
            dist.barrier(trainer.groups.dp)
            if dist.get_rank() == 1:
                os._exit(0)

    with ResilientTrainer(Layout(2), lambda groups: faults.build(groups)[:3]) as trainer:
        trainer.train(batches, 3, after_step=after_step, loss_fn=loss_fn)
        assert [(each.source, each.iteration) for each in trainer.recoveries] == [("replicas", 2)]
        assert [result.skipped for result in results.values()] == [False, True, False]
        assert trainer.scheduler.num_steps == 2
        assert math.isfinite(results[2].loss)
