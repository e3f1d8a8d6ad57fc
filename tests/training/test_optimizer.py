"""A step is one decision, and parameter groups have their settings from the start."""

import math

import pytest
import torch
import torch.distributed as dist
from megatron.core import parallel_state
from megatron.core.distributed import DistributedDataParallel, param_and_grad_buffer
from megatron.core.optimizer import ChainedOptimizer, OptimizerConfig, get_megatron_optimizer
from megatron.core.optimizer_param_scheduler import OptimizerParamScheduler

from pgkit import ConfigError, Layout, ProcessGroupCollection
from pgkit.checkpoint import load_checkpoint, save_checkpoint
from pgkit.training import get_model, get_optimizer, train_step, wrap_model
from pgkit.training.config_reading import ddp_config_from
from pgkit.upstream.megatron import ddp_settings
from tests.models import MOE, OVERLAP, build, global_batch, own_share, provider, tiny_config, train

pytestmark = pytest.mark.newest
create = ProcessGroupCollection.create
FP16 = {"fp16": True, "params_dtype": torch.float16, "pipeline_dtype": torch.float16}
REPLICATED = {"use_distributed_optimizer": False}
SCALED = {"lr": 1e-3, "initial_loss_scale": 64, "min_loss_scale": 16, "loss_scale_window": 2}


def batches(step):
    return global_batch(step, ((2, 8),) * 4)


def model_on(groups, ddp=None, *, tied=False, frozen_stage=None, wrap=True, **overrides):
    groups.rng.seed(7)
    config = tiny_config(groups.layout, **{"num_layers": 2} | overrides)
    model = get_model(provider(config, tied=tied), wrap_with_ddp=False, groups=groups)
    if groups.pp.rank() == frozen_stage:
        model[0].requires_grad_(False)
    return wrap_model(model, ddp_config=ddp) if wrap else model


def alone():
    return create(Layout(ranks=[dist.get_rank()]))


def stock_optimizer(model, groups, **settings):
    distributed = model[0].ddp_config.use_distributed_optimizer
    config = OptimizerConfig(use_distributed_optimizer=distributed, **settings)
    with groups.activate():
        return get_megatron_optimizer(
            config, model, use_gloo_process_groups=False, pg_collection=groups
        )


def step_by_hand(model, optimizer, groups, overflow=None, rank=0):
    """`optimizer.step()` on gradients of 1. Those of `overflow` are infinite on one rank."""
    with groups.activate():
        optimizer.zero_grad()
        for name, parameter in model[0].named_parameters():
            if parameter.requires_grad:
                kind = "experts" if ".experts." in name else "dense"
                bad = kind == overflow and dist.get_rank() == rank
                parameter.main_grad.fill_(math.inf if bad else optimizer.get_loss_scale().item())
        return optimizer.step()


def flat(model):
    return torch.cat([parameter.detach().flatten() for parameter in model[0].parameters()])


@pytest.mark.patches
@pytest.mark.ranks(4)
def test_one_overflow_anywhere_moves_the_one_scale_once(tmp_path):
    # The scale halves from the second overflow on, and doubles after two clean steps in a row.
    story = [("experts", 64), ("dense", 32), (None, 32), ("experts", 16), ("dense", 16)]
    story += [(None, 16), (None, 32), ("experts", 32), (None, 32), (None, 64)]
    with create(Layout(4, pp=2, ep=2)) as groups:
        for ddp, frozen_stage in ((None, None), (None, 0), (REPLICATED, 0)):
            model = model_on(groups, ddp, frozen_stage=frozen_stage, **MOE, **FP16)
            optimizer = get_optimizer(model, SCALED)
            norms = set()
            for step, (overflow, scale) in enumerate(story):
                before = flat(model)
                applied, norm, _ = step_by_hand(model, optimizer, groups, overflow, rank=3)
                assert applied == (overflow is None)
                assert applied or flat(model).equal(before)
                parts = optimizer.chained_optimizers
                assert [part.get_loss_scale().item() for part in parts] == [scale] * 2
                norms |= {float(norm)} if applied else set()
                if step == 5 and frozen_stage is None:
                    save_checkpoint(tmp_path, step, model, optimizer)
            assert len(norms) == 1  # every part was unscaled by the scale in force
            if frozen_stage is None:
                straight, optimizer = flat(model), get_optimizer(model, SCALED)
                load_checkpoint(tmp_path, model, optimizer)
                for overflow, scale in story[6:]:
                    step_by_hand(model, optimizer, groups, overflow, rank=3)
                    assert optimizer.get_loss_scale().item() == scale
                assert flat(model).equal(straight)

        model = model_on(groups, **MOE, **FP16)
        stock = stock_optimizer(model, groups, fp16=True, hysteresis=1, **SCALED)
        step_by_hand(model, stock, groups, "experts", rank=3)
        assert [part.get_loss_scale().item() for part in stock.chained_optimizers] == [64, 32]


@pytest.mark.patches
@pytest.mark.skipif(
    not hasattr(OptimizerConfig, "grad_norm_skip_threshold"), reason="this Megatron has none"
)
@pytest.mark.ranks(2)
def test_a_stage_with_nothing_to_train_skips_a_large_step_too():
    with create(Layout(pp=2)) as groups:
        model = model_on(groups, REPLICATED, frozen_stage=0)
        before = flat(model)
        settings = {"lr": 1e-3, "grad_norm_skip_threshold": 1e-3}
        stock = stock_optimizer(model, groups, **settings)
        assert step_by_hand(model, stock, groups)[0] == (groups.pp.rank() == 0)
        assert not step_by_hand(model, get_optimizer(model, settings), groups)[0]
        assert flat(model).equal(before)
        settings["grad_norm_skip_threshold"] = 1e3
        assert step_by_hand(model, get_optimizer(model, settings), groups)[0]


@pytest.mark.patches
@pytest.mark.ranks(2)
def test_a_nan_on_one_rank_is_a_skipped_step_on_all():
    def loss_fn(values, _):
        return values * (math.nan if dist.get_rank() else 1)

    checked = {"check_for_nan_in_grad": True}
    with create(Layout(2)) as groups:
        model = model_on(groups, checked)
        with groups.activate():
            model[0].buffers[0].grad_data.fill_(math.nan)
            with pytest.raises(RuntimeError, match="found NaN"):  # Megatron, left to itself
                model[0].finish_grad_sync()
        for ddp in (checked, checked | OVERLAP | {"check_for_large_grads": True}):
            model = model_on(groups, ddp)
            optimizer, before = get_optimizer(model, {"lr": 1e-3}), flat(model)
            assert train_step(model, optimizer, batches(0), loss_fn=loss_fn).skipped
            assert not step_by_hand(model, optimizer, groups, "dense")[0]
            assert flat(model).equal(before)
            assert not train_step(model, optimizer, batches(0)).skipped


@pytest.mark.patches
@pytest.mark.ranks(2)
def test_zeros_are_counted_once_in_every_expert():
    with create(Layout(tp=2, ep=2, expt_tp=1)) as groups, alone() as single:
        total = flat(model_on(single, wrap=False, add_bias_linear=True, **MOE)).numel()
        model = model_on(groups, add_bias_linear=True, **MOE)
        optimizer = get_optimizer(model, {"lr": 1e-3, "log_num_zeros_in_grad": True})
        with groups.activate():
            model[0].zero_grad_buffer()
            assert optimizer.step()[2] == total
            knows_experts = hasattr(optimizer.chained_optimizers[0], "expert_tp_group")
            assert (ChainedOptimizer.count_zeros(optimizer) == total) == knows_experts


@pytest.mark.patches
@pytest.mark.ranks(2)
def test_fp32_accumulation_stays_with_the_model_that_asked_for_it():
    accumulating = OVERLAP | {"reduce_scatter_with_fp32_accumulation": True}
    stock, calls = param_and_grad_buffer.reduce_scatter_with_fp32_accumulation, []

    def counted(*args, **kwargs):
        calls.append(None)
        return stock(*args, **kwargs)

    param_and_grad_buffer.reduce_scatter_with_fp32_accumulation = counted
    with create(Layout(2)) as groups:
        models = [model_on(groups, ddp) for ddp in (OVERLAP, accumulating)]
        plain, asked = ((model, get_optimizer(model, {"lr": 1e-3})) for model in models)
        expected = train(*plain, groups, range(2), batches)
        assert not calls
        torch.testing.assert_close(train(*asked, groups, range(2), batches), expected)
        assert calls

        (chunk,) = model_on(groups, wrap=False)
        with groups.activate(), ddp_settings.restoring_reduce_scatter():
            ddp = ddp_config_from(accumulating)
            DistributedDataParallel(chunk.config, ddp, chunk, pg_collection=groups)
            assert param_and_grad_buffer.dist_reduce_scatter_func is counted


@pytest.mark.patches
@pytest.mark.ranks(1)
def test_groups_start_as_under_a_constant_scheduler_and_follow_a_later_one(tmp_path):
    def settings_of(optimizer):
        return sorted((group["lr"], group["weight_decay"]) for group in optimizer.param_groups)

    def schedule(optimizer, style):
        return OptimizerParamScheduler(
            optimizer, 0.0, 0.5, 0.0, 0, 4, style, 0.25, 0.25, 4, "constant"
        )

    settings = {"lr": 0.5, "weight_decay": 0.25, "decoupled_lr": 0.125, "decoupled_min_lr": 0.0625}
    expected = [(0.125, 0.25), (0.5, 0.0), (0.5, 0.25)]
    with create(Layout()) as groups:
        model = model_on(groups)
        stock = stock_optimizer(model, groups, min_lr=0.0, **settings)
        assert settings_of(stock) == [(0.5, 0.25)] * 3
        schedule(stock, "constant")
        optimizer = get_optimizer(model, settings)
        assert settings_of(optimizer) == settings_of(stock) == expected

        schedule(optimizer, "linear").step(2)
        halfway = [(0.09375, 0.25), (0.25, 0.0), (0.25, 0.25)]
        assert settings_of(optimizer) == halfway
        save_checkpoint(tmp_path, 2, model, optimizer)
        optimizer = get_optimizer(model, settings)
        load_checkpoint(tmp_path, model, optimizer)
        assert settings_of(optimizer) == halfway

        optimizer = get_optimizer(model, settings | {"min_lr": 0.25})
        schedule(optimizer, "linear").step(4)
        assert settings_of(optimizer) == [(0.0625, 0.25), (0.25, 0.0), (0.25, 0.25)]


@pytest.mark.skipif(not hasattr(tiny_config(Layout()), "use_mup"), reason="this Megatron has none")
@pytest.mark.ranks(1)
def test_mup_scales_the_rate_and_epsilon_of_hidden_weights():
    with create(Layout()) as groups:
        model = model_on(groups, REPLICATED, use_mup=True, mup_base_hidden_size=8)
        optimizer = get_optimizer(model, {"lr": 1.0, "eps": 0.5})
        found = {p: (g["lr"], g["eps"]) for g in optimizer.param_groups for p in g["params"]}
        for name, parameter in model[0].named_parameters():
            hidden = "decoder" in name and parameter.dim() == 2
            assert found[parameter] == ((0.25, 0.125) if hidden else (1.0, 0.5)), name


@pytest.mark.ranks(4)
@pytest.mark.slow
def test_borrowed_optimizer_instances_give_the_single_rank_norm_or_are_refused():
    def two_steps(groups, ddp):
        model = model_on(groups, ddp, **MOE)
        return train(model, get_optimizer(model, {"lr": 1e-3}), groups, range(2), batches)

    name = "num_distributed_optimizer_instances"
    with alone() as groups:
        expected = two_steps(groups, None)
    with create(Layout(4)) as groups, pytest.raises(ConfigError, match=f"{name}=2.*made for 1"):
        two_steps(groups, {name: 2})
    parallel_state.initialize_model_parallel(
        create_gloo_process_groups=False, expert_model_parallel_size=2, **{name: 2}
    )
    groups = ProcessGroupCollection.from_mpu()
    for ddp in (None, {name: 2}, {name: 2, "average_in_collective": True} | OVERLAP, REPLICATED):
        torch.testing.assert_close(two_steps(groups, ddp), expected, rtol=1e-5, atol=0)
    for ddp in ({name: 1}, {name: 4}, REPLICATED | {name: 2}):
        with pytest.raises(ConfigError, match=name):
            two_steps(groups, ddp)


@pytest.mark.ranks(2)
def test_a_bad_setting_on_one_rank_is_raised_on_all():
    with create(Layout(2)) as groups:
        model = model_on(groups)
        with pytest.raises(ConfigError, match="optimizer='soap'"):
            get_optimizer(model, {"lr": 1e-3, "optimizer": ["adam", "soap"][dist.get_rank()]})
        optimizer = get_optimizer(model, {"lr": 1e-3})
        assert not train_step(model, optimizer, own_share(batches(0), groups)).skipped


@pytest.mark.ranks(1)
@pytest.mark.parametrize("distributed", [True, False])
def test_float64_is_refused_by_name(distributed):
    with (
        ProcessGroupCollection.create(Layout()) as groups,
        pytest.raises(ConfigError, match=r"params_dtype=torch\.float64"),
    ):
        build(groups, params_dtype=torch.float64, ddp={"use_distributed_optimizer": distributed})
