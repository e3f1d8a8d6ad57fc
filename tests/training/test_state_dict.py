"""`optimizer.state_dict()` and `load_state_dict` resume a run, as with torch's optimizers."""

import copy

import pytest
import torch
import torch.distributed as dist

from pgkit import ConfigError, Layout
from pgkit.training import get_optimizer, wrap_model
from tests.models import BF16, MOE, train
from tests.training.test_host_optimizer import ADAM, AWARE, batches, built, create, on_host
from tests.training.test_muon import with_muon
from tests.training.test_optimizer import FP16, model_on

NARROW = AWARE | {"exp_avg_dtype": "bf16", "exp_avg_sq_dtype": "fp16"}
SCALED = {"initial_loss_scale": 64, "loss_scale_window": 1}


def assert_refuses_the_other_ranks(optimizer, folder):
    torch.save(optimizer.state_dict(), folder / str(rank := dist.get_rank()))
    dist.barrier()
    own, other = (torch.load(folder / str(each), weights_only=False) for each in (rank, 1 - rank))
    dist.barrier()
    optimizer.load_state_dict(own)
    with pytest.raises(ConfigError, match="Each rank must load its own"):
        optimizer.load_state_dict(other)


@pytest.mark.newest
@pytest.mark.ranks(2)
def test_each_rank_goes_on_from_its_own_and_refuses_anothers(tmp_path):
    with create(Layout(2, ep=2)) as groups:
        for form, precision in ((NARROW, BF16), (on_host(0.5), {}), (SCALED, FP16)):
            sizes = precision | MOE | {"num_layers": 1}
            unbroken = built(groups, ADAM | form, **sizes)
            train(*unbroken, groups, [0], batches)
            weights, state = copy.deepcopy((unbroken[0][0].state_dict(), unbroken[1].state_dict()))
            model, optimizer = built(groups, ADAM | form | {"lr": 1}, init_method_std=0.1, **sizes)
            optimizer.load_state_dict(state)
            model[0].load_state_dict(weights)
            expected = train(*unbroken, groups, [1, 2], batches)
            assert train(model, optimizer, groups, [1, 2], batches) == expected
            assert optimizer.get_loss_scale() == unbroken[1].get_loss_scale()

        with pytest.raises(ConfigError, match="other tensors"):
            built(groups, ADAM | NARROW, **sizes)[1].load_state_dict(state)
        assert_refuses_the_other_ranks(optimizer, tmp_path)


@pytest.mark.ranks(2)
def test_a_part_with_nothing_to_train_is_left_out():
    with create(Layout(2, ep=2)) as groups:
        model = model_on(groups, wrap=False, num_layers=1, **MOE)
        for name, parameter in model[0].named_parameters():
            parameter.requires_grad_("experts" in name)
        model = wrap_model(model)
        optimizer = get_optimizer(model, ADAM | {"optimizer_cpu_offload": True})
        assert optimizer.config.optimizer_offload_fraction == 1  # as with Megatron's flag
        weights, state = copy.deepcopy((model[0].state_dict(), optimizer.state_dict()))
        expected = train(model, optimizer, groups, range(3), batches)
        model[0].load_state_dict(weights)
        optimizer.load_state_dict(state)
        assert train(model, optimizer, groups, range(3), batches) == expected


@with_muon
@pytest.mark.newest
@pytest.mark.ranks(2)
def test_layer_wise_muon_refuses_another_replicas(tmp_path):
    with create(Layout(2)) as groups:
        for precision in ({}, BF16):
            _, optimizer = built(groups, ADAM | {"optimizer": "muon"}, num_layers=1, **precision)
            assert_refuses_the_other_ranks(optimizer, tmp_path)
