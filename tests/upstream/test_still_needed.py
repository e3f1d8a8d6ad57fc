"""What pgkit changes outside `activate()`. If a test fails, drop that change."""

import copy
import inspect

import pytest
import torch
from megatron.core import jit, tensor_parallel
from megatron.core.distributed import DistributedDataParallel, param_and_grad_buffer
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
from megatron.core.transformer.module import Float16Module

from pgkit import ConfigError, Layout, ProcessGroupCollection, training
from pgkit.models import heads
from pgkit.upstream.megatron import ddp_settings
from pgkit.upstream.megatron.versions import MEGATRON
from tests.models import BF16, build, global_batch, provider, tiny_config

pytestmark = [pytest.mark.newest, pytest.mark.patches]
create = ProcessGroupCollection.create


def stock_gpt(groups, **settings):
    groups.rng.seed(1)
    return provider(tiny_config(groups.layout, **settings))(True, True, pg_collection=groups)


def test_the_embedding_has_no_padding_idx():
    assert "padding_idx" not in inspect.signature(tensor_parallel.VocabParallelEmbedding).parameters


def test_importing_reads_torch_jit_script_before_0_21():
    unguarded = "\njit_fuser = torch.jit.script" in inspect.getsource(jit)
    assert unguarded == (MEGATRON < (0, 21))


@pytest.mark.ranks(1)
def test_a_refusal_to_build_does_not_name_its_setting():
    with create(Layout()) as groups, groups.activate():
        with pytest.raises(AssertionError, match=r"^zero_centered_gamma"):
            stock_gpt(groups, layernorm_zero_centered_gamma=True)
        config = tiny_config(Layout(), layernorm_zero_centered_gamma=True)
        with pytest.raises(ConfigError, match="layernorm_zero_centered_gamma=True"):
            training.get_model(provider(config))


@pytest.mark.ranks(2)
def test_its_own_initial_weights_depend_on_the_layout():
    def first_rows(layout):
        with create(layout) as groups, groups.activate():
            return stock_gpt(groups).output_layer.weight[:4].detach()

    assert not first_rows(Layout(tp=2)).equal(first_rows(Layout(2)))


@pytest.mark.ranks(1)
def test_its_optimizer_leaves_each_groups_rate_and_decay_to_a_scheduler():
    with create(Layout()) as groups, groups.activate():
        model = training.wrap_model(stock_gpt(groups))
        config = OptimizerConfig(lr=1, weight_decay=0.5, use_distributed_optimizer=True)
        options = {"use_gloo_process_groups": False, "pg_collection": groups}
        stock = get_megatron_optimizer(config, model, **options)
        decays = {group["weight_decay"] for group in stock.param_groups if group["wd_mult"] == 0}
        assert decays == {0.5}


@pytest.mark.ranks(1)
def test_ddp_raises_on_the_rank_that_has_a_nan():
    ddp_settings.leave_nan_check_to_the_optimizer = lambda chunk: None
    with create(Layout()) as groups:
        model, optimizer = build(groups, ddp={"check_for_nan_in_grad": True})
        with pytest.raises(RuntimeError, match="NaN"):
            training.train_step(
                model, optimizer, global_batch(0)[:1], loss_fn=lambda values, _: values * torch.nan
            )


@pytest.mark.ranks(1)
def test_fp32_accumulation_replaces_a_function_for_the_whole_process():
    before = param_and_grad_buffer.dist_reduce_scatter_func
    with create(Layout()) as groups, groups.activate():
        (wrapped,) = training.wrap_model(stock_gpt(groups))
        settings = copy.copy(wrapped.ddp_config)
        settings.reduce_scatter_with_fp32_accumulation = True
        DistributedDataParallel(wrapped.config, settings, stock_gpt(groups), pg_collection=groups)
    assert param_and_grad_buffer.dist_reduce_scatter_func is not before


@pytest.mark.ranks(1)
def test_the_wrapper_for_16_bits_does_not_pass_a_new_head_on():
    with create(Layout()) as groups, groups.activate():
        gpt = stock_gpt(groups, **BF16)
        wrapper = Float16Module(gpt.config, gpt)
        wrapper.output_layer = head = torch.nn.Linear(32, 1)
        assert gpt.output_layer is not head
        heads.adopt_head(wrapper)
        assert gpt.output_layer is head


@pytest.mark.ranks(2)
def test_gptmodel_splits_a_padding_mask_on_the_first_stage_only():
    seen = []
    with create(Layout(tp=2)) as groups, groups.activate():
        groups.rng.seed(1)
        last = provider(tiny_config(groups.layout))(False, True, pg_collection=groups)
        last.decoder.register_forward_pre_hook(
            lambda _, args, kwargs: seen.append(kwargs["padding_mask"].shape), with_kwargs=True
        )
        last.set_input_tensor(torch.zeros(4, 1, 32, device=groups.device))
        tokens = torch.zeros(1, 8, dtype=torch.long, device=groups.device)
        last(tokens, tokens, None, padding_mask=tokens.bool())
    assert seen == [(1, 8)]
