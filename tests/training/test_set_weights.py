"""Default settings train from the first step, and from the weights that the model has."""

import pytest
import torch
from megatron.core.optimizer import OptimizerConfig

from pgkit import ConfigError, Layout, ProcessGroupCollection
from pgkit.models.record import sync_params
from pgkit.training import get_model, get_optimizer, train_step
from tests.models import BF16, OVERLAP, full_weights, global_batch, provider, tiny_config

pytestmark = pytest.mark.newest
BATCH = global_batch(0, ((2, 8),))


def model_of(groups, seed, ddp=None, **fields):
    groups.rng.seed(seed)
    config = tiny_config(groups.layout, num_layers=1, **fields)
    return get_model(provider(config), ddp_config=ddp, groups=groups)


def by_state_dict(model, other):
    model[0].load_state_dict(other[0].state_dict())


def through_data(model, other):
    for own, theirs in zip(model[0].parameters(), other[0].parameters(), strict=True):
        own.data.copy_(theirs)


def by_new_data(model, other):
    for own, theirs in zip(model[0].parameters(), other[0].parameters(), strict=True):
        own.data = theirs.detach().clone()


@pytest.mark.ranks(2)
def test_weights_set_after_get_optimizer_train_as_those_set_before():
    plain = {"use_distributed_optimizer": False}
    with ProcessGroupCollection.create(Layout(2)) as groups:
        for ddp, fields, setter in [
            (None, BF16, by_state_dict),
            (OVERLAP, BF16, through_data),
            (plain, BF16, through_data),
            (None, BF16, by_new_data),
            (None, {}, by_new_data),
        ]:
            models = [model_of(groups, seed, ddp, **fields) for seed in (1, 2)]
            optimizers = [get_optimizer(model, {"lr": 1e-3}) for model in models]
            setter(*models)
            for model, optimizer in zip(models, optimizers, strict=True):
                for _ in range(2):
                    train_step(model, optimizer, BATCH)
                sync_params(model)
            found, expected = (full_weights(model, groups) for model in models)
            torch.testing.assert_close(found, expected, rtol=0, atol=0)


@pytest.mark.ranks(1)
def test_other_elements_keep_their_precision_and_a_new_dtype_is_refused():
    with ProcessGroupCollection.create(Layout()) as groups:
        model = model_of(groups, 1, **BF16)
        optimizer = get_optimizer(model, {"lr": 1e-5})
        train_step(model, optimizer, BATCH)
        weight = model[0].module.module.output_layer.weight
        expected = weight.main_param.clone()
        assert not expected.equal(expected.bfloat16().float())
        weight.data[0, 0] = expected[0] = 0.5
        optimizer.prepare_grads()
        assert weight.main_param.equal(expected)

        model[0].float()
        with pytest.raises(ConfigError, match=r"from torch\.bfloat16 to torch\.float32"):
            train_step(model, optimizer, BATCH)


@pytest.mark.ranks(1)
def test_fp16_trains_from_its_first_step_unless_told_a_scale():
    with ProcessGroupCollection.create(Layout()) as groups:
        plain = {"use_distributed_optimizer": False}
        model = model_of(groups, 1, plain, fp16=True, params_dtype=torch.float16)
        for kind in (dict, OptimizerConfig):
            assert not train_step(model, get_optimizer(model, kind(lr=1e-3)), BATCH).skipped
            chosen = get_optimizer(model, kind(lr=1e-3, initial_loss_scale=2**32))
            assert chosen.get_loss_scale() == 2**32
