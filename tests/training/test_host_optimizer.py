"""`optimizer_cpu_offload` gives the plain optimizer's run, whatever is done to it between steps."""

import pytest
import torch
from megatron.core.optimizer.cpu_offloading import HybridDeviceOptimizer

from pgkit import Layout, ProcessGroupCollection
from pgkit.checkpoint import load_checkpoint, save_checkpoint
from pgkit.reshard import Resharder
from pgkit.training import (
    get_optimizer,
    load_megatron_optimizer,
    load_megatron_param_and_grad,
    offload_megatron_optimizer,
    offload_megatron_param_and_grad,
)
from pgkit.upstream.megatron.wrappers import inner_optimizers
from tests.models import BF16, MOE, OVERLAP, full_weights, global_batch, train
from tests.training.test_optimizer import FP16, REPLICATED, alone, model_on

create = ProcessGroupCollection.create
ADAM = {"lr": 1e-2, "adam_eps": 1e-4, "weight_decay": 0.1}
SGD = {"optimizer": "sgd", "lr": 0.1, "sgd_momentum": 0.5}
AWARE = {"use_precision_aware_optimizer": True}
SERIAL = {"overlap_cpu_optimizer_d2h_h2d": False, "use_torch_optimizer_for_cpu_offload": True}


def on_host(fraction):
    offload = {"optimizer_cpu_offload": True, "overlap_cpu_optimizer_d2h_h2d": True}
    return offload | {"optimizer_offload_fraction": fraction}


def batches(step):
    return global_batch(step, ((1, 8),) * 2)


def built(groups, settings, ddp=None, **model):
    chunks = model_on(groups, ddp, **model)
    return chunks, get_optimizer(chunks, settings)


def away(model, optimizer):
    offload_megatron_optimizer(optimizer)
    offload_megatron_param_and_grad(model, offload_grad=True)


def back(model, optimizer, groups):
    load_megatron_param_and_grad(model, groups.device, load_grad=True)
    load_megatron_optimizer(optimizer)


def relay(folder, stages, **model):
    """Each stage takes a step from the last one's checkpoint. Every other one is offloaded while
    it saves and loads."""
    steps = []
    for step, (groups, settings, ddp) in enumerate(stages):
        run = built(groups, settings, ddp, **model)
        if step % 2:
            away(*run)
        if step:
            load_checkpoint(folder, *run)
        back(*run, groups)
        steps += train(*run, groups, [2 * step], batches)
        away(*run)
        back(*run, groups)
        steps += train(*run, groups, [2 * step + 1], batches)
        if step % 2:
            away(*run)
        save_checkpoint(folder, step, *run)
    return steps, run


def state_of(optimizer):
    return [
        (master, inner.state[master]["exp_avg"], inner.state[master]["exp_avg_sq"])
        for inner in inner_optimizers(optimizer)
        for group in inner.param_groups
        for master in group["params"]
    ]


@pytest.mark.patches
@pytest.mark.ranks(2)
def test_it_equals_one_rank_and_resumes_on_any_layout_and_at_any_fraction(tmp_path):
    with create(Layout(2)) as dp, create(Layout(2, tp=2)) as tp, alone() as single:
        stages = [(dp, on_host(0.5), None), (tp, on_host(0.3) | AWARE, None), (dp, {}, None)]
        found, _ = relay(tmp_path, [(g, ADAM | own, ddp) for g, own, ddp in stages], num_layers=1)
        plain = built(single, ADAM, REPLICATED, num_layers=1)
        torch.testing.assert_close(
            found, train(*plain, single, range(6), batches), rtol=1e-5, atol=0
        )


@pytest.mark.slow
@pytest.mark.parametrize("kind", [ADAM, SGD], ids=["adam", "sgd"])
@pytest.mark.ranks(2)
def test_experts_and_stages_at_the_ends_of_the_range(kind, tmp_path):
    with create(Layout(2, ep=2)) as ep, create(Layout(2, pp=2)) as pp, alone() as single:
        stages = [(pp, kind, REPLICATED), (ep, kind | on_host(1.0) | SERIAL, OVERLAP)]
        stages += [(pp, kind | on_host(0.0), None), (ep, kind | on_host(0.5), None)]
        found, _ = relay(tmp_path, stages, tied=True, **MOE)
        plain = built(single, kind, REPLICATED, tied=True, **MOE)
        torch.testing.assert_close(
            found, train(*plain, single, range(8), batches), rtol=1e-5, atol=0
        )


@pytest.mark.slow
@pytest.mark.parametrize(
    "precision", [pytest.param(BF16, marks=pytest.mark.newest), FP16], ids=["bf16", "fp16"]
)
@pytest.mark.ranks(2)
def test_master_weights_and_moments_cross_between_the_three_forms(precision, tmp_path):
    settings = ADAM | {"lr": 1e-6}  # too small a step for the weights to keep without masters
    forms = [on_host(0.5) | AWARE, AWARE, on_host(1.0) | AWARE | SERIAL, on_host(0.5), {}]
    with create(Layout(2)) as groups:
        stages = [(groups, settings | form, None) for form in forms]
        found, (_, last) = relay(tmp_path, stages, num_layers=1, **precision)
        model, plain = built(groups, settings, num_layers=1, **precision)
        expected = train(model, plain, groups, range(10), batches)
        torch.testing.assert_close(found, expected, rtol=2**-7, atol=0)  # bf16's last bit
        for (master, *moments), (unbroken, *own) in zip(*map(state_of, (last, plain)), strict=True):
            torch.testing.assert_close(master, unbroken, rtol=0, atol=3e-7)
            for moment, other in zip(moments, own, strict=True):
                assert (moment - other).norm() <= 2**-7 * other.norm()


@pytest.mark.ranks(1)
def test_weights_that_are_set_later_are_not_undone(tmp_path):
    def by_hand(source, model):
        for own, new in zip(model[0].parameters(), source[0].parameters(), strict=True):
            own.data.copy_(new)

    def resharded(source, model):
        with Resharder(source, model) as moving:
            moving.run()

    def loaded(source, model):
        save_checkpoint(tmp_path, 0, source)
        load_checkpoint(tmp_path, model)

    with alone() as groups:
        for precision, form in (({}, {}), (BF16, {}), (BF16, AWARE)):
            sizes = {"num_layers": 1} | precision
            run = built(groups, {"lr": 0.0} | on_host(0.5) | form, **sizes)
            (hybrid,) = (inner.optimizer for inner in inner_optimizers(run[1]))
            assert isinstance(hybrid, HybridDeviceOptimizer)
            assert hybrid.cpu_optimizers
            assert hybrid.gpu_optimizer
            for number, setter in enumerate((by_hand, resharded, loaded), 2):
                source = model_on(groups, wrap=False, init_method_std=0.1 * number, **sizes)
                setter(source, run[0])
                train(*run, groups, [number], batches)
                torch.testing.assert_close(
                    full_weights(run[0], groups), full_weights(source, groups), rtol=0, atol=0
                )


@pytest.mark.cuda
@pytest.mark.ranks(1, backend="nccl")
def test_the_hosts_share_stays_there_and_an_offload_takes_the_rest(tmp_path):
    def share_on_device(hybrid):
        held = [v for own in hybrid.sub_optimizers for v in own.state.values()]
        sizes = [v[name] for v in held for name in ("exp_avg", "exp_avg_sq", "master_param")]
        return sum(t.numel() for t in sizes if t.is_cuda) / sum(t.numel() for t in sizes)

    with alone() as groups:
        settings = ADAM | on_host(0.5) | AWARE
        first, second = (built(groups, settings, num_layers=1, **BF16) for _ in "ab")
        train(*first, groups, [0], batches)
        save_checkpoint(tmp_path, 1, *first)
        away(*second)
        load_checkpoint(tmp_path, *second)
        hybrids = [inner_optimizers(run[1])[0].optimizer for run in (first, second)]
        assert share_on_device(hybrids[1]) == 0
        back(*second, groups)
        assert 0.2 < share_on_device(hybrids[1]) == share_on_device(hybrids[0]) <= 0.5
        assert train(*second, groups, [1, 2], batches) == train(*first, groups, [1, 2], batches)
