"""`Resharder(optimizers=)` against the run that was never moved."""

import contextlib

import pytest
import torch
import torch.distributed as dist

from pgkit import ConfigError, Layout, LayoutError, ProcessGroupCollection, training
from pgkit.models.record import sync_params
from pgkit.reshard import ReshardError
from pgkit.tensors.view import ModelView
from pgkit.upstream.megatron.optimizers import grad_scalers
from pgkit.witness import install_witness
from tests import models
from tests.reshard.sides import Built, assert_same, resharder, weights
from tests.training.test_muon import MUON, with_muon

WHOLE = {"use_distributed_optimizer": False}
FP16 = {"fp16": True, "params_dtype": torch.float16, "pipeline_dtype": torch.float16}
PRECISION_AWARE = {"use_precision_aware_optimizer": True, "store_param_remainders": False}


@contextlib.contextmanager
def run_on(layout, seed, *, ddp=None, settings=None, tied=False, prepare=None, **config):
    if dist.get_rank() not in layout.ranks:
        yield Built(layout)
        return
    with ProcessGroupCollection.create(layout) as groups:
        groups.rng.seed(seed)
        provide = models.provider(models.tiny_config(layout, **config), tied=tied)
        chunks = training.get_model(provide, wrap_with_ddp=False, groups=groups)
        if prepare:
            prepare(chunks)
        model = training.wrap_model(chunks, ddp_config=ddp, groups=groups)
        settings = {"lr": seed / 1000} | (settings or {})  # so the rate has to move too
        yield Built(groups, model, training.get_optimizer(model, settings))


def mover(source, target, **options):
    return resharder(source, target, optimizers=(source.optimizer, target.optimizer), **options)


def train(built, *steps):
    if built.model is None:
        return None
    found = models.train(built.model, built.optimizer, built.groups, steps)
    sync_params(built.model)
    return found


def there_and_back(home, away, *, ours=None, theirs=None, **common):
    """The run that comes back goes on bit for bit, and so does its copy, up to rounding."""
    ours, theirs = common | (ours or {}), common | (theirs or {})
    with (
        run_on(home, 1, **ours) as unbroken,
        run_on(away, 2, **theirs) as moved,
        run_on(home, 3, **ours) as back,
        mover(unbroken, moved, bucket_bytes=20_000) as there,
        mover(moved, back) as returning,
    ):
        train(unbroken, 0)
        there.run()  # into an optimizer that has not stepped
        train(moved, 7)
        train(unbroken, 1)
        there.run()
        assert_same(weights(moved), weights(unbroken))
        returning.run()
        expected = train(unbroken, 2, 3)
        assert train(back, 2, 3) == expected
        assert_same(weights(back), weights(unbroken))
        if (found := train(moved, 2, 3)) and expected:
            torch.testing.assert_close(found, expected, rtol=0.02, atol=0)


@pytest.mark.newest
@pytest.mark.ranks(2)
def test_a_run_goes_there_and_back():
    ours = {"ddp": models.OVERLAP}
    there_and_back(Layout(2), Layout(tp=2), ours=ours, theirs={"ddp": WHOLE}, **models.BF16)


@pytest.mark.slow
@pytest.mark.ranks(4)
def test_between_any_layouts_and_ranks():
    there_and_back(Layout(4, pp=2), Layout(4, tp=2), tied=True, **models.BF16)
    there_and_back(Layout(ep=2, ranks=[0, 1]), Layout(ranks=[1, 2, 3]), **models.MOE)


@pytest.mark.slow
@pytest.mark.newest
@pytest.mark.ranks(2)
def test_between_the_forms_of_adam():
    there_and_back(Layout(2), Layout(pp=2), theirs={"settings": PRECISION_AWARE}, **models.BF16)
    scaled = PRECISION_AWARE | dict.fromkeys(("main_params_dtype", "exp_avg_dtype"), torch.float16)
    there_and_back(Layout(2), Layout(2), settings=scaled, **models.BF16)
    narrow = PRECISION_AWARE | {"store_param_remainders": True, "exp_avg_dtype": torch.bfloat16}
    there_and_back(Layout(2), Layout(pp=2), settings=narrow, **models.BF16)


@with_muon
@pytest.mark.slow
@pytest.mark.newest
@pytest.mark.ranks(2)
def test_muon_goes_from_layer_wise_to_plain():
    there_and_back(Layout(2), Layout(tp=2), theirs={"ddp": WHOLE}, settings=MUON, **models.BF16)


@pytest.mark.ranks(2)
def test_offloaded_sides_move_the_loss_scale_and_a_witness():
    witnesses = []
    options = FP16 | {"settings": {"initial_loss_scale": 64, "loss_scale_window": 2}}
    options["prepare"] = lambda chunks: witnesses.append(install_witness(chunks, 8))
    with run_on(Layout(2), 1, **options) as a, run_on(Layout(2), 2, **options) as b:
        train(a, 0, 1, 2)
        witnesses[0].allocate(3, optimizer=a.optimizer)
        with mover(a, b) as moving:
            for built in (a, b):
                training.offload_megatron_param_and_grad(built.model, offload_grad=True)
                training.offload_megatron_optimizer(built.optimizer)
            moving.run()
        assert moving.received_bytes == 0
        for built in (a, b):
            training.load_megatron_param_and_grad(built.model, built.groups.device, load_grad=True)
            training.load_megatron_optimizer(built.optimizer)
        assert witnesses[1].allocated == 3
        assert train(b, 3, 4) == train(a, 3, 4)
        assert grad_scalers(b.optimizer)[0].scale.item() == 256


@pytest.mark.ranks(2)
def test_a_weight_is_not_sent_beside_its_master():
    with (
        run_on(Layout(ranks=[0]), 1, **models.BF16) as a,
        run_on(Layout(ranks=[1]), 2, **models.BF16) as b,
    ):
        train(a, 0)
        if a.model:
            ModelView.of(a.model, a.groups).shards()[0].tensor.fill_(3)  # as a user may
        with mover(a, b) as moving:
            moving.run()
        expected = weights(a)
        assert_same(weights(b), expected)
    state = 3 * 4 * sum(tensor.numel() for tensor in expected.values())
    sent = (state, 0) if a.model else (0, state)
    assert (moving.sent_bytes, moving.received_bytes) == sent


@pytest.mark.ranks(2)
def test_mismatches_are_refused_on_every_rank_with_nothing_written():
    def freeze(chunks):
        next(chunks[0].parameters()).requires_grad_(False)

    home, away = Layout(ranks=[0]), Layout(ranks=[1])
    with run_on(home, 1) as a:
        for options, said in [
            ({"settings": {"optimizer": "sgd"}, "ddp": WHOLE}, "target's momentum_buffer"),
            ({"prepare": freeze}, "target's nothing"),
            (models.BF16, "float32 in the source and bfloat16"),
        ]:
            with run_on(away, 2, **options) as b, pytest.raises(ReshardError, match=said):
                mover(a, b)
        with run_on(away, 2) as b:
            own = a.optimizer or b.optimizer
            for given, said in [((a.optimizer, None), "on each rank"), (own, "no pair")]:
                with pytest.raises((ConfigError, ReshardError), match=said):
                    resharder(a, b, optimizers=given)
            with pytest.raises(LayoutError, match="optimizers"):
                resharder(a, b, optimizers=a.model and (own, None))

            if b.model:
                b = Built(b.groups, b.model, torch.optim.AdamW(b.model[0].parameters()))
            before = weights(b)
            with mover(a, b) as moving, pytest.raises(ReshardError, match="the same groups"):
                moving.run()
            assert_same(weights(b), before)
