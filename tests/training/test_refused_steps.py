"""A step that cannot be meant raises on every rank, and costs nothing."""

import contextlib

import pytest
import torch
import torch.distributed as dist
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
from megatron.core.tensor_parallel import vocab_parallel_cross_entropy

from pgkit import ConfigError, GroupError, Layout, ProcessGroupCollection
from pgkit.training import (
    compute_log_probs,
    get_model,
    get_optimizer,
    load_megatron_optimizer,
    load_megatron_param_and_grad,
    offload_megatron_optimizer,
    offload_megatron_param_and_grad,
    train_step,
    unwrap_model,
    wrap_model,
)
from tests.models import BF16, MOE, build, global_batch, provider, tiny_config

pytestmark = pytest.mark.newest
create = ProcessGroupCollection.create
BATCH = global_batch(0, ((2, 8), (1, 6)))
REPLICATED = {"use_distributed_optimizer": False}


def refused(message):
    return pytest.raises(ConfigError, match=message)


@pytest.mark.ranks(2)
@pytest.mark.parametrize(("ddp", "options"), [(None, MOE), (REPLICATED, BF16)])
def test_a_mistake_on_one_rank_raises_on_all(ddp, options):
    at_fault = dist.get_rank() == 1
    with create(Layout(pp=2, vpp=2), timeout=60) as groups:
        other, others_optimizer = build(groups, ddp=ddp, **options)
        expected = [train_step(other, others_optimizer, BATCH) for _ in range(3)]
        model, optimizer = build(groups, ddp=ddp, **options)
        of_one_chunk = get_optimizer(model[:1], {"lr": 1e-3})
        results = [train_step(model, optimizer, BATCH)]
        good = {"model": model, "optimizer": optimizer, "microbatches": BATCH, "groups": groups}

        for message, bad in [
            ("another model", {"optimizer": others_optimizer}),
            ("does not update decoder", {"optimizer": of_one_chunk}),
            ("optimizer is a NoneType", {"optimizer": None}),
            ("optimizer is a SGD", {"optimizer": torch.optim.SGD(model[0].parameters())}),
            ("has 1 chunks", {"model": model[0]}),
            (r"virtual stages \[1, 0\]", {"model": model[::-1]}),
            ("needs a model in DDP", {"model": unwrap_model(model)}),
            ("model holds NoneType", {"model": None}),
            ("loss_fn is a str", {"loss_fn": "ppo"}),
            ("output_fn is a int", {"output_fn": 0}),
            ("not iterable", {"microbatches": None}),
        ]:
            with refused(message):
                train_step(**good | bad if at_fault else good)
        with pytest.raises(GroupError if at_fault else ConfigError, match="is not a collection"):
            train_step(**good | {"groups": "all"} if at_fault else good)
        for mode in (torch.no_grad, torch.inference_mode):
            with mode() if at_fault else contextlib.nullcontext(), refused("no gradients"):
                train_step(**good)
        with refused("rank 1 came to run compute_log_probs"):
            compute_log_probs(model, BATCH) if at_fault else train_step(**good)

        if at_fault:
            offload_megatron_optimizer(optimizer)
        with refused("optimizer is offloaded"):
            train_step(**good)
        load_megatron_optimizer(optimizer)
        if at_fault:
            offload_megatron_param_and_grad(model, offload_grad=True)
        with refused("model is offloaded"):
            compute_log_probs(model, BATCH)
        load_megatron_param_and_grad(model, groups.device)
        with refused("gradients are offloaded"):
            train_step(**good)
        load_megatron_param_and_grad(model, groups.device, load_grad=True)

        stranger = torch.ones((), requires_grad=True)
        for bad in [
            {"loss_fn": lambda values, _: -values.detach()},
            {"loss_fn": lambda values, _: values.detach() * stranger},
            {"output_fn": lambda logits, _: logits[..., 0].detach()},
        ]:
            with refused("depends on a trainable parameter"):
                train_step(**good | bad)
        assert results + [train_step(**good) for _ in range(2)] == expected


@pytest.mark.ranks(2)
def test_tensor_parallel_ranks_must_pass_the_same_tokens():
    with create(Layout(tp=2), timeout=60) as groups:
        model, optimizer = build(groups)
        for key in ("input_ids", "labels"):
            with refused(f"different {key}"):
                train_step(model, optimizer, [BATCH[0] | {key: BATCH[0][key] * dist.get_rank()}])


@pytest.mark.ranks(2)
@pytest.mark.parametrize("ddp", [None, REPLICATED])
def test_a_model_that_changed_after_it_was_wrapped(ddp):
    with create(Layout(2)) as groups:
        model, optimizer = build(groups, ddp=ddp)
        again = wrap_model(unwrap_model(model))
        with refused("wrapped in DDP again"):
            train_step(model, optimizer, BATCH)
        with refused("made before the model was last wrapped"):
            train_step(again, optimizer, BATCH)
        found = train_step(again, get_optimizer(again, {"lr": 1e-3}), BATCH)
        assert found == train_step(*build(groups), BATCH)

        (gpt,) = get_model(provider(tiny_config(Layout())), wrap_with_ddp=False, groups=groups)
        gpt.embedding.requires_grad_(False)
        model = wrap_model(gpt, ddp_config=ddp)
        optimizer = get_optimizer(model, {"lr": 1e-3})
        gpt.embedding.requires_grad_(True)
        with refused("embedding.word_embeddings.weight would not be trained"):
            train_step(model, optimizer, BATCH)
        gpt.embedding.requires_grad_(False)

        gpt.output_layer.requires_grad_(False)
        with refused("would still move output_layer.weight"):
            train_step(model, optimizer, BATCH)
        optimizer = get_optimizer(model, {"lr": 1e-3, "weight_decay": 0}) if ddp else None
        if optimizer:  # it leaves the frozen weight out, which is as the user means it
            before = gpt.output_layer.weight.clone()
            assert not train_step(model, optimizer, BATCH).skipped
            assert gpt.output_layer.weight.equal(before)


@pytest.mark.ranks(2)
def test_some_microbatches_may_have_a_constant_loss():
    def constant_on_the_second(values, microbatch):
        return -values if len(values) == 2 else torch.zeros(())

    def zero_on_the_second(values, microbatch):
        return -values * (len(values) == 2)

    for layout in (Layout(pp=2), Layout(2)):
        with create(layout, timeout=60) as groups:
            own = BATCH[groups.dp.rank() :: groups.dp.size()]
            found, expected = (
                train_step(*build(groups), own, loss_fn=loss_fn)
                for loss_fn in (constant_on_the_second, zero_on_the_second)
            )
            assert found == expected


def stock_optimizer(model, groups, **settings):
    with groups.activate():
        config = OptimizerConfig(lr=1e-3, **settings)
        return get_megatron_optimizer(
            config, model, use_gloo_process_groups=False, pg_collection=groups
        )


@pytest.mark.ranks(1)
def test_unusual_steps_that_are_meant_still_run():
    def log_probs(logits, labels):
        return -vocab_parallel_cross_entropy(logits, labels)  # which works in place

    with ProcessGroupCollection.create(Layout()) as groups:
        expected = train_step(*build(groups), BATCH)
        model, _ = build(groups)
        found = train_step(model, stock_optimizer(model, groups), BATCH)
        assert found.grad_norm == pytest.approx(expected.grad_norm, rel=1e-5)

        full = {"recompute_granularity": "full", "recompute_method": "uniform"}
        config = tiny_config(Layout(), recompute_num_layers=1, **full)
        (gpt,) = get_model(provider(config), wrap_with_ddp=False, groups=groups)
        for name, parameter in gpt.named_parameters():
            parameter.requires_grad_("linear_qkv" in name)
        model = wrap_model(gpt)
        optimizer, row = get_optimizer(model, {"lr": 1e-3}), global_batch(0, ((1, 16),))
        assert train_step(model, optimizer, row, output_fn=log_probs).grad_norm > 0

        gpt.probe = torch.nn.Linear(64, 1)
        with pytest.warns(UserWarning, match=r"probe\.weight came after DDP"):
            train_step(model, optimizer, row, output_fn=lambda logits, _: gpt.probe(logits)[..., 0])
        assert gpt.probe.weight.grad.any()


@pytest.mark.ranks(2)
def test_an_optimizer_with_two_loss_scales_is_refused():
    fp16 = {"fp16": True, "params_dtype": torch.float16}
    with ProcessGroupCollection.create(Layout(ep=2)) as groups:
        model, _ = build(groups, **MOE | fp16)
        optimizer = stock_optimizer(model, groups, use_distributed_optimizer=True, **fp16)
        with pytest.raises(ConfigError, match="each have a dynamic loss scale"):
            train_step(model, optimizer, BATCH)
