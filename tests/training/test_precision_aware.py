"""The precision-aware optimizer trains as the plain one does, and its state goes anywhere."""

import copy
import functools

import pytest
import torch
import torch.distributed as dist

from pgkit import Layout, ProcessGroupCollection
from pgkit.checkpoint import load_checkpoint, save_checkpoint
from pgkit.models.record import sync_params
from pgkit.recovery import ResilientTrainer
from pgkit.reshard import Resharder
from pgkit.training import get_model, get_optimizer, init_megatron_optim_config
from pgkit.training.offload import (
    load_megatron_optimizer,
    load_megatron_param_and_grad,
    offload_megatron_optimizer,
    offload_megatron_param_and_grad,
)
from pgkit.upstream.megatron.wrappers import inner_optimizers
from tests.checkpoint.helpers import full_state
from tests.models import (
    BF16,
    MOE,
    OVERLAP,
    full_weights,
    global_batch,
    provider,
    tiny_config,
    train,
)

create = ProcessGroupCollection.create
assert_equal = functools.partial(torch.testing.assert_close, atol=0, rtol=0)
PLAIN = {}
REMAINDERS = {"use_precision_aware_optimizer": "true"}
BF16_MOMENTS = REMAINDERS | {"exp_avg_dtype": "bf16", "exp_avg_sq_dtype": "torch.bfloat16"}
WHOLE_MASTERS = BF16_MOMENTS | {"store_param_remainders": False}
ALL_FP16 = REMAINDERS | dict.fromkeys(
    ("exp_avg_dtype", "exp_avg_sq_dtype", "main_params_dtype"), "fp16"
)
FP16 = {"fp16": True, "params_dtype": torch.float16, "pipeline_dtype": torch.float16}


def batches(step):
    return global_batch(step, ((2, 8),) * 2)


def job(groups, form, seed=7, ddp=None, fields=BF16, vocab=64):
    groups.rng.seed(seed)
    config = tiny_config(groups.layout, num_layers=1, **fields)
    model = get_model(provider(config, vocab=vocab), ddp_config=ddp, groups=groups)
    return model, get_optimizer(model, {"lr": 1e-3, "initial_loss_scale": 64} | form)


def trained(made, groups, *steps):
    """The losses and norms, the weights, and what the torch optimizers store."""
    results = train(*made, groups, steps, batches)
    sync_params(made[0])
    adams = [inner.optimizer for inner in inner_optimizers(made[1])]
    stored = [
        {name: v for name, v in adam.state[p].items() if p.itemsize == 2 or name != "master_param"}
        for adam in adams
        for group in adam.param_groups
        for p in group["params"]
    ]
    return results, full_weights(made[0], groups), copy.deepcopy(stored)


@pytest.mark.newest
@pytest.mark.slow
@pytest.mark.ranks(2)
def test_each_form_trains_as_one_rank_and_resumes_bit_for_bit(tmp_path):
    half, single, own = torch.float16, torch.float32, torch.bfloat16
    bf16_grads = {"main_grads_dtype": "bf16"}, {"grad_reduce_in_fp32": False}
    with create(Layout(2)) as groups, create(Layout(ranks=[dist.get_rank()])) as alone:
        for number, (form, ddp, fields, dtypes) in enumerate([
            (REMAINDERS, OVERLAP, BF16, (single, torch.int16)),
            (WHOLE_MASTERS | bf16_grads[0], bf16_grads[1], BF16, (own, single)),
            (ALL_FP16, None, BF16, (half, half)),
            (REMAINDERS, None, FP16, (single, single)),
            (ALL_FP16, None, {}, (half, None)),
        ]):  # fmt: skip
            unbroken, resumed = (job(groups, form, seed, ddp, fields) for seed in (7, 8))
            first, _, stored = trained(unbroken, groups, 0, 1)
            found = [stored[0].get(name) for name in ("exp_avg", "master_param")]
            assert tuple(getattr(each, "dtype", None) for each in found) == dtypes
            folder = tmp_path / str(number)
            saving = save_checkpoint(folder, 2, *unbroken, async_save=number % 2 == 0)
            expected = trained(unbroken, groups, 2, 3)
            if number % 2 == 0:
                saving.wait()
            load_checkpoint(folder, *resumed)
            assert_equal(trained(resumed, groups, 2, 3), expected)
            plain, *_ = trained(job(alone, PLAIN, fields=fields), alone, 0, 1, 2, 3)
            torch.testing.assert_close(first + expected[0], plain, rtol=2**-7, atol=0)


def state_of(model, optimizer, groups):
    """That of a plain optimizer, with the bytes of each value put together."""
    state = full_state(model, optimizer, groups)
    for name in ("master", "exp_avg", "exp_avg_sq"):
        parts = [state.pop((name, place)) for place in range(4)]
        state[name] = {
            key: torch.stack([part[key] for part in parts], -1).byte().view(torch.float32)
            for key in parts[0]
        }
    return state


@pytest.mark.slow
@pytest.mark.ranks(2)
def test_the_state_crosses_forms_and_layouts(tmp_path):
    fields = BF16 | MOE
    with create(Layout(2, tp=2)) as split, create(Layout(2, ep=2)) as groups:
        plain = job(split, PLAIN, fields=fields)
        train(*plain, split, range(2), batches)
        save_checkpoint(tmp_path / "plain", 2, *plain)
        expected = state_of(*plain, split)
        for number, (form, error) in enumerate(
            ((REMAINDERS, 2**-23), (WHOLE_MASTERS, 2**-8), (ALL_FP16, 2**-10))
        ):
            narrow, back = job(groups, form, 8, fields=fields), job(split, PLAIN, 9, fields=fields)
            train(*narrow, groups, range(number), batches)
            load_checkpoint(tmp_path / "plain", *narrow)
            save_checkpoint(tmp_path / str(number), 2, *narrow)
            load_checkpoint(tmp_path / str(number), *back)
            torch.testing.assert_close(state_of(*back, split), expected, rtol=error, atol=1e-12)


@pytest.mark.patches
@pytest.mark.ranks(1)
def test_weights_that_are_set_later_are_not_undone(tmp_path):
    def by_hand(model):
        model[0].load_state_dict(other[0].state_dict())

    def by_resharder(model):
        with Resharder(other, model) as moving:
            moving.run()

    assert init_megatron_optim_config({"lr": 1e-3} | ALL_FP16).exp_avg_dtype == torch.float16
    with create(Layout()) as groups:
        other, _ = job(groups, PLAIN, seed=8)
        other[0].module.module.output_layer.weight.data[:32] = 0  # with a remainder, that is NaN
        save_checkpoint(tmp_path, 0, other)
        by_load = functools.partial(load_checkpoint, tmp_path)
        for form in (REMAINDERS, WHOLE_MASTERS, ALL_FP16):
            made = job(groups, form)
            for setter in (by_hand, by_resharder, by_load):
                for rate, then in ((1e-2, setter), (0.0, lambda model: None)):
                    for group in made[1].param_groups:
                        group["lr"] = rate
                    train(*made, groups, [0], batches)
                    then(made[0])
                # A master in fp16 cannot tell which way its weight was rounded.
                error = 2**-7 if (form, setter) == (ALL_FP16, by_hand) else 0
                found, expected = (full_weights(model, groups) for model in (made[0], other))
                torch.testing.assert_close(found, expected, rtol=error, atol=0)


@pytest.mark.newest
@pytest.mark.ranks(1)
def test_an_offloaded_one_saves_and_loads(tmp_path):
    def offloaded(call, model, optimizer, with_model):
        offload_megatron_optimizer(optimizer)
        if with_model:
            offload_megatron_param_and_grad(model)
        call(model, optimizer)
        load_megatron_param_and_grad(model, groups.device)
        load_megatron_optimizer(optimizer)

    with create(Layout()) as groups:
        for number, form in enumerate((BF16_MOMENTS, ALL_FP16)):
            unbroken, resumed = job(groups, form), job(groups, form, seed=8)
            train(*unbroken, groups, [0], batches)
            folder = tmp_path / str(number)
            offloaded(functools.partial(save_checkpoint, folder, 1), *unbroken, number == 1)
            offloaded(functools.partial(load_checkpoint, folder), *resumed, number == 1)
            assert_equal(trained(resumed, groups, 1), trained(unbroken, groups, 1))
            save_checkpoint(folder, 2, *unbroken, async_save=True).wait()
            load_checkpoint(folder, *resumed)
            assert_equal(trained(resumed, groups, 2), trained(unbroken, groups, 2))


@pytest.mark.slow
@pytest.mark.ranks(1)
def test_recovery_a_partial_load_and_megatrons_own_state_dict_keep_the_state(tmp_path):
    def failing_once(step):
        if step == 1 and fuse:
            raise fuse.pop()
        return batches(step)

    for number, form in enumerate((REMAINDERS, ALL_FP16)):
        fuse = [dist.DistBackendError("link down")]
        with ResilientTrainer(Layout(1), functools.partial(job, form=form)) as trainer:
            trainer.train(failing_once, 3)
            assert [each.source for each in trainer.recoveries] == ["replicas"]
            recovered = trained((trainer.model, trainer.optimizer), trainer.groups)
        with create(Layout()) as groups:
            made = job(groups, form)
            assert_equal(recovered[1:], trained(made, groups, 0, 1, 2)[1:])
            assert {g["step"] for g in made[1].state_dict()["optimizer"]["param_groups"]} == {3}

            save_checkpoint(folder := tmp_path / str(number), 3, *made)
            larger, smaller = job(groups, form, 8, vocab=96), job(groups, form, 9)
            _, before, _ = trained(larger, groups, 0)
            load_checkpoint(folder, *larger, strict=False)
            save_checkpoint(folder, 4, *larger)
            load_checkpoint(folder, *smaller, strict=False)
            key = "output_layer.weight"
            assert_equal(full_weights(larger[0], groups)[key][64:], before[key][64:])
            found, expected = (trained(each, groups, 3, 4)[0] for each in (smaller, made))
            torch.testing.assert_close(found, expected, rtol=2**-7 * number, atol=0)
