"""A resumed run is the saved one, with what the program has changed, or it is refused."""

import dataclasses
import functools
import os
import signal

import pytest
import torch
import torch.distributed as dist
from torch.optim import lr_scheduler

from pgkit import Layout, ProcessGroupCollection, training
from pgkit.checkpoint import CheckpointError, load_checkpoint, save_checkpoint
from pgkit.recovery import ResilientTrainer
from pgkit.testing import run_ranks
from tests.checkpoint.helpers import scheduler_for, step
from tests.models import global_batch, provider, tiny_config

create = ProcessGroupCollection.create


def start(groups, schedule=None, *, vocab=64, **optimizer_config):
    groups.rng.seed(1)
    provide = provider(tiny_config(groups.layout, num_layers=1), vocab=vocab)
    model = training.get_model(provide, groups=groups)
    optimizer = training.get_optimizer(model, {"lr": 0.5, "weight_decay": 0.25} | optimizer_config)
    if schedule is None:
        return model, optimizer
    return model, optimizer, training.get_scheduler(optimizer, schedule)


def rate_and_decay(optimizer):
    return max((group["lr"], group["weight_decay"]) for group in optimizer.param_groups)


@pytest.mark.newest
@pytest.mark.ranks(1)
def test_a_changed_schedule_rate_or_decay_is_refused_until_a_side_is_chosen(tmp_path):
    with create(Layout(1)) as groups:
        finished = start(groups, {"lr_decay_steps": 2})
        step(*finished[:2], groups, 0)
        finished[2].step(2)
        save_checkpoint(tmp_path, 2, *finished)
        save_checkpoint(tmp_path, 3, *start(groups))
        longer = {"lr_decay_steps": 8}
        by_hand, lowered = start(groups), start(groups)
        for group in lowered[1].param_groups:
            group["lr"] = 0.25
        for iteration, state, message in [
            (2, start(groups, longer), "with lr_decay_steps=2, .* have lr_decay_steps=8"),
            (2, (*by_hand, scheduler_for(by_hand[1])), "lr_decay_style='linear'"),
            (2, start(groups, {"lr_decay_steps": 2}, adam_beta2=0.5), r"betas=\(0.9, 0.5\)"),
            (2, start(groups), "with lr=0.0, .* have lr=0.5"),
            (3, start(groups, lr=0.125), "lr=0.5.* have .*lr=0.125"),
            (3, lowered, "lr=0.5.* have lr=0.25"),
            (3, start(groups, weight_decay=0.5), "with weight_decay=0.25, .* weight_decay=0.5"),
        ]:
            before = rate_and_decay(state[1])
            with pytest.raises(CheckpointError, match=message):
                load_checkpoint(tmp_path, *state, iteration=iteration)
            assert rate_and_decay(state[1]) == before

        for flags, side, expected in [
            ({}, "own", (0.75, 0.5)),
            ({"override_opt_param_scheduler": True}, None, (0.75, 0.5)),
            ({}, "saved", (0, 0.25)),
            ({"use_checkpoint_opt_param_scheduler": True}, None, (0, 0.25)),
        ]:
            state = start(groups, longer | flags, lr=1.0, weight_decay=0.5)
            load_checkpoint(tmp_path, *state, iteration=2, hyperparameters=side)
            assert (rate_and_decay(state[1]), state[2].num_steps) == (expected, 2)
            adam = state[1].chained_optimizers[0].optimizer
            assert {int(moments["step"]) for moments in adam.state.values()} == {1}


def torch_run(make_scheduler=None, *, steps=0, lr=0.5, decay=0.25):
    model = torch.nn.Linear(1, 1)
    groups = [{"params": [model.weight], "weight_decay": decay}, {"params": [model.bias]}]
    optimizer = torch.optim.AdamW(groups, lr=lr)
    scheduler = make_scheduler and make_scheduler(optimizer)
    for _ in range(steps):
        optimizer.step()
        scheduler.step()
    return model, optimizer, scheduler


class OwnDecay(lr_scheduler.LRScheduler):
    def __init__(self, optimizer, total):
        self.total = total
        super().__init__(optimizer)

    def get_lr(self):
        return [rate * (1 - self.last_epoch / self.total) for rate in self.base_lrs]


@pytest.mark.ranks(1)
def test_a_scheduler_class_of_the_users_and_a_warm_up_from_zero(tmp_path):
    short, long = (functools.partial(OwnDecay, total=total) for total in (3, 9))
    with create(Layout(1)) as groups, groups.activate():
        save_checkpoint(tmp_path, 1, *torch_run(short, steps=3))
        load_checkpoint(tmp_path, *torch_run(short))
        with pytest.raises(CheckpointError, match=r"with total=3, .* have total=9"):
            load_checkpoint(tmp_path, *torch_run(long))
        save_checkpoint(tmp_path, 2, *torch_run())
        model, optimizer, _ = torch_run()
        optimizer.param_groups[0]["lr"] = 0
        load_checkpoint(tmp_path, model, optimizer)
        assert optimizer.param_groups[0]["lr"] == 0.5


@pytest.mark.newest
@pytest.mark.ranks(1)
def test_torchs_schedules_and_rates_set_by_hand(tmp_path):
    def cosine(steps):
        return functools.partial(lr_scheduler.CosineAnnealingLR, T_max=steps)

    def linear(steps):
        return functools.partial(lr_scheduler.LambdaLR, lr_lambda=lambda done: 1 - done / steps)

    def chain(optimizer):
        parts = [lr_scheduler.LinearLR(optimizer, total_iters=2), cosine(9)(optimizer)]
        return lr_scheduler.SequentialLR(optimizer, parts, [2])

    with create(Layout(1)) as groups:
        save = functools.partial(save_checkpoint, tmp_path, groups=groups)
        load = functools.partial(load_checkpoint, tmp_path, groups=groups)
        for kind in (
            chain,
            linear(4),
            functools.partial(lr_scheduler.OneCycleLR, max_lr=1, total_steps=9),
            functools.partial(lr_scheduler.CyclicLR, base_lr=0.1, max_lr=1, step_size_up=2),
            functools.partial(lr_scheduler.CosineAnnealingWarmRestarts, T_0=2, T_mult=2),
            cosine(3),
        ):
            save(1, *(saved := torch_run(kind, steps=3)))
            load(*(state := torch_run(kind)))
            assert rate_and_decay(state[1]) == rate_and_decay(saved[1])
        with pytest.raises(CheckpointError, match=r"with weight_decay=0\.25"):
            load(*torch_run(cosine(3), decay=0.5))
        with pytest.raises(CheckpointError, match=r"with T_max=3, .* have T_max=6"):
            load(*(state := torch_run(cosine(6))))
        load(*state, hyperparameters="own")
        assert rate_and_decay(state[1]) == pytest.approx((0.25, 0.25))

        save(1, *torch_run(linear(2), steps=2))
        with pytest.raises(CheckpointError, match=r"lr at step 2=0\.0, .* lr at step 2=0\.25"):
            load(*torch_run(linear(4)))

        for group in (by_hand := torch_run())[1].param_groups:
            group["lr"] = 0.125
        save(2, *by_hand)
        load(*(state := torch_run()))
        assert rate_and_decay(state[1]) == (0.125, 0.25)
        with pytest.raises(CheckpointError, match=r"with lr=0\.5, .* have lr=1"):
            load(*torch_run(lr=1))


class Trainable(torch.nn.Linear):
    """It leaves its frozen weight out of checkpoints."""

    def sharded_state_dict(self, **_):
        return {"bias": self.bias}


@pytest.mark.ranks(1)
def test_a_strict_load_misses_what_was_not_saved(tmp_path):
    with create(Layout(1)) as groups:
        model, optimizer, scheduler = start(groups, {})
        save_checkpoint(tmp_path, 1, model)
        for state in ((optimizer, None), (None, scheduler)):
            with pytest.raises(CheckpointError, match=r"Missing from it: opt.*weights_only=True"):
                load_checkpoint(tmp_path, model, *state)
        loaded = load_checkpoint(tmp_path, model, optimizer, scheduler, strict=False)
        assert loaded.missing_keys == ("opt_param_scheduler", "optimizer")

        module = Trainable(3, 3)
        module.weight.requires_grad_(False)
        save_checkpoint(tmp_path, 2, module, groups=groups)
        load_checkpoint(tmp_path, module, groups=groups)
        module.weight[1, 2] += 1e-3
        with pytest.raises(CheckpointError, match="other values of weight"):
            load_checkpoint(tmp_path, module, groups=groups)
        with pytest.raises(CheckpointError, match="Missing from it: weight"):
            load_checkpoint(tmp_path, module.requires_grad_(), groups=groups)


@dataclasses.dataclass
class Cursor:
    shard: int


@pytest.mark.ranks(4)
def test_each_member_gets_the_extra_of_its_own_place(tmp_path):
    rank = dist.get_rank()
    with (
        create(Layout(4, tp=2)) as split,
        create(Layout(4, pp=2)) as staged,
        create(Layout(4, tp=2, pp=2)) as single,
    ):

        def moved(extra, source, target, **options):
            save_checkpoint(tmp_path, 1, {}, extra=extra, groups=source)
            return load_checkpoint(tmp_path, {}, allow=[Cursor], groups=target, **options).extra

        own = Cursor(split.dp.rank())
        assert moved(own, split, staged) == Cursor(staged.dp.rank())
        assert moved(None if split.tp.rank() else own, split, split) == own
        assert moved(staged.pp.rank(), staged, single) == single.pp.rank()
        assert moved(None if rank else "once", split, single) == "once"
        assert moved(dict([("a", 1), ("b", 2)][:: 1 if rank else -1]), split, single)["b"] == 2
        for extra, source, target, message in [
            (own, split, single, "dp 2 is 1"),
            (staged.pp.rank(), staged, split, "pp 2 is 1"),
        ]:
            with pytest.raises(CheckpointError, match=f"{message}.*all_extras=True"):
                moved(extra, source, target)
        assert moved(own, split, single, weights_only=True) is None
        everyone = moved(own, split, single, all_extras=True)
        assert [(at.dp, cursor.shard) for at, cursor in everyone.items()] == [
            (0, 0),
            (0, 0),
            (1, 1),
            (1, 1),
        ]


@pytest.mark.ranks(2)
def test_a_background_save_keeps_the_values_of_its_call(tmp_path):
    with create(Layout(2)) as groups:
        save_checkpoint(tmp_path, 0, {}, groups=groups)
        live = {"seen": torch.zeros(1)}
        if dist.get_rank():  # so that the first member's save cannot end before its change
            dist.barrier()
        options = {"extra": live, "metadata": live, "async_save": True, "groups": groups}
        handle = save_checkpoint(tmp_path, 1, {}, **options)
        live["seen"] += 1
        if not dist.get_rank():
            dist.barrier()
        assert torch.load(handle.wait() / "common.pt")["content_metadata"]["seen"] == 0
        assert load_checkpoint(tmp_path, {}, groups=groups).extra["seen"] == 0


@pytest.mark.ranks(2)
def test_a_trainer_goes_on_from_an_earlier_job_as_it_is_told(tmp_path):
    def job(layout, steps, **options):
        def build(groups):
            return start(groups, {"lr_decay_steps": steps}, vocab=64 + 8 * layout.tp, lr=0.01)

        with ResilientTrainer(layout, build, tmp_path, **options) as trainer:
            trainer.train(lambda number: global_batch(number, ((1, 4),) * 2), until=steps // 2)
            return rate_and_decay(trainer.optimizer)[0]

    job(Layout(2, tp=2), 2)
    assert job(Layout(2), 4, vocab_size=64, hyperparameters="own") == 0.005


def lose_a_rank_of_a_padded_model(folder):
    def build(groups):
        return start(groups, vocab=64 + 8 * (groups.layout.tp - 1))

    def batches(number):
        if number == 1 and dist.get_rank():
            os.kill(os.getpid(), signal.SIGKILL)
        return global_batch(number, ((1, 4),))

    with ResilientTrainer(Layout(2, tp=2), build, folder, save_every=1, timeout=120) as trainer:
        trainer.train(batches, until=2)
        return [(each.source, each.iteration, each.layout.tp) for each in trainer.recoveries]


def test_a_recovery_knows_that_its_own_build_pads_one_vocabulary(tmp_path):
    survivor, _ = run_ranks(lose_a_rank_of_a_padded_model, 2, tmp_path, expendable=[1])
    assert survivor == [("checkpoint", 1, 1)]
