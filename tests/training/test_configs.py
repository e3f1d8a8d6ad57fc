import dataclasses
import inspect

import pytest
import torch
from megatron.core import ModelParallelConfig, timers
from megatron.core.optimizer import OptimizerConfig
from omegaconf import OmegaConf

from pgkit import ConfigError, Layout, ProcessGroupCollection
from pgkit.training import (
    FakeTimers,
    get_optimizer,
    init_megatron_optim_config,
    init_model_parallel_config,
)
from tests.models import build, train

pytestmark = pytest.mark.newest
READERS = [
    (init_megatron_optim_config, OptimizerConfig),
    (init_model_parallel_config, ModelParallelConfig),
]


def test_absent_keys_get_verls_defaults():
    config = init_megatron_optim_config({"lr": 1e-5})
    assert (config.optimizer, config.weight_decay) == ("adam", 0.01)
    assert (config.use_distributed_optimizer, config.bf16, config.fp16) == (True, True, False)
    parallel = init_model_parallel_config({"sequence_parallel": True})
    assert (parallel.params_dtype, parallel.pipeline_dtype) == (torch.bfloat16, torch.bfloat16)
    assert (parallel.timers, parallel.sequence_parallel) == (FakeTimers(), False)


def test_a_config_as_users_write_it_equals_a_clean_one():
    written = OmegaConf.create("""
        learning_rate: "1e-5"
        min_lr: ${learning_rate}
        optimizer: AdamW
        betas: [0.8, "0.95"]
        eps: 1e-6
        max_grad_norm: "2"
        weight_decay: 0
        loss_scale: null
        hysteresis: "3"
        use_distributed_optimizer: "False"
        dtype: torch.float16
    """)
    assert init_megatron_optim_config(written) == OptimizerConfig(
        lr=1e-5,
        min_lr=1e-5,
        adam_beta1=0.8,
        adam_beta2=0.95,
        adam_eps=1e-6,
        clip_grad=2.0,
        weight_decay=0.0,
        hysteresis=3,
        initial_loss_scale=2**15,
        fp16=True,
        params_dtype=torch.float16,
    )


@pytest.mark.parametrize(("read", "config_class"), READERS)
def test_every_number_that_megatron_has_a_field_for_is_carried(read, config_class):
    carried = 0
    for field in dataclasses.fields(config_class):
        if field.init and type(field.default) in (int, float):
            value = field.default + 1 if type(field.default) is int else field.default / 2
            try:
                expected = getattr(config_class(**{field.name: value}), field.name)
            except (AssertionError, ValueError):
                continue  # it needs another setting too
            assert getattr(read({field.name: str(value)}), field.name) == expected
            carried += 1
    assert carried >= 5


@pytest.mark.parametrize("read", [reader for reader, _ in READERS])
@pytest.mark.parametrize(
    ("settings", "dtype"),
    [
        ({"dtype": "bf16"}, torch.bfloat16),
        ({"param_dtype": "BFloat16", "bf16": True}, torch.bfloat16),
        ({"params_dtype": torch.float32}, torch.float32),
        ({"torch_dtype": "fp32"}, torch.float32),
        ({"dtype": "half"}, torch.float16),
        ({"fp16": True}, torch.float16),
        ({"fp16": False}, torch.bfloat16),
        ({"bf16": False}, torch.float32),
    ],
)
def test_precision_follows_the_dtype(read, settings, dtype):
    config = read(settings)
    assert config.params_dtype == dtype
    assert (config.bf16, config.fp16) == (dtype == torch.bfloat16, dtype == torch.float16)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"weight_decy": 0.1}, "Did you mean 'weight_decay'"),
        ({"lr": "fast"}, "lr='fast'"),
        ({"lr": "1,5"}, "lr='1,5'"),
        ({"lr": True}, "lr=True"),
        ({"lr": -1}, "negative"),
        ({"lr": 1, "learning_rate": 2}, "lr=1.0 and learning_rate=2.0"),
        ({"betas": 0.9}, "not a pair"),
        ({"betas": "(0.9, 1.5)"}, "adam_beta2=1.5"),
        ({"hysteresis": 2.5}, "whole number"),
        ({"bf16": "maybe"}, "neither true nor false"),
        ({"dtype": "fp32", "bf16": True}, "contradicts"),
        ({"fp16": True, "bf16": True}, "contradicts"),
        ({"dtype": "bfloat"}, "not a dtype"),
        ({"dtype": "int8"}, "cannot train"),
        ("lr: 1", "is a str"),
    ],
)
def test_a_bad_setting_is_named(settings, message):
    with pytest.raises(ConfigError, match=message):
        init_megatron_optim_config(settings)


def test_a_config_may_name_an_optimizer_that_only_megatron_builds():
    assert init_megatron_optim_config({"optimizer": "muon"}).optimizer == "muon"


def test_bad_parallel_settings_are_named():
    with pytest.raises(ConfigError, match="Did you mean 'tensor_model_parallel_size'"):
        init_model_parallel_config({"tensor_parallel_size": 2})
    with pytest.raises(ConfigError, match="context_parallel_size=0"):
        init_model_parallel_config({"context_parallel_size": 0})
    with pytest.raises(ConfigError, match="Megatron refuses"):
        init_model_parallel_config({"defer_embedding_wgrad_compute": True})


@pytest.mark.ranks(2)
def test_fake_timers_work_in_megatron_and_sizes_come_from_the_collection():
    for real, fake in ((timers.Timers, FakeTimers()), (timers.Timer, FakeTimers()("name"))):
        methods = [name for name, _ in inspect.getmembers(real, inspect.isfunction)]
        assert [name for name in methods if name[0] != "_" and not hasattr(fake, name)] == []
    with ProcessGroupCollection.create(Layout(pp=2, vpp=2)) as groups:
        parallel = init_model_parallel_config({}, groups=groups)
        assert parallel.pipeline_model_parallel_size == 2
        assert parallel.virtual_pipeline_model_parallel_size == 2
        model, _ = build(groups, timers=parallel.timers)
        optimizer = get_optimizer(model, {"lr": 1e-3, "timers": FakeTimers()})
        assert train(model, optimizer, groups, [0]) == train(*build(groups), groups, [0])
