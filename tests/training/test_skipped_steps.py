"""A step that is not taken changes nothing, and masked tokens reach nothing."""

import math

import pytest
import torch
import torch.distributed as dist

from pgkit import ConfigError, Layout, ProcessGroupCollection
from pgkit.training import (
    compute_log_probs,
    get_model,
    get_optimizer,
    register_pre_decoder_hook,
    train_step,
    unwrap_model,
)
from pgkit.upstream.megatron.optimizers import grad_scalers
from pgkit.upstream.megatron.wrappers import inner_optimizers
from tests.models import BF16, MOE, build, global_batch, provider, tiny_config

pytestmark = pytest.mark.newest
create = ProcessGroupCollection.create
BATCH = global_batch(0, ((2, 8), (1, 6)))
BIAS = MOE | {"moe_router_enable_expert_bias": True, "moe_router_score_function": "sigmoid"}
GLOBAL_AUX = {"moe_router_load_balancing_type": "global_aux_loss", "moe_aux_loss_coeff": 0.1}
FP16 = {"fp16": True, "params_dtype": torch.float16, "pipeline_dtype": torch.float16}


class Statistics(torch.nn.Module):
    """It keeps state in each of the ways that modules do."""

    def __init__(self):
        super().__init__()
        self.norm = torch.nn.BatchNorm1d(32, affine=False)
        self.register_buffer("replaced", torch.zeros(()))
        self.register_buffer("constant", torch.arange(3).expand(2, 3))
        self.current_max_attn_logits = torch.zeros(())  # as Transformer Engine's attention has

    def forward(self, hidden):
        self.current_max_attn_logits = self.current_max_attn_logits + 1
        if self.training:
            self.norm(hidden.detach().flatten(0, 1))
            self.replaced = self.replaced + 1


def with_statistics(groups, optimizer_config, **options):
    def provide(**arguments):
        chunk = provider(tiny_config(groups.layout, **options))(**arguments)
        chunk.statistics = Statistics()
        register_pre_decoder_hook(chunk, lambda chunk, hidden: chunk.statistics(hidden))
        return chunk

    groups.rng.seed(1)
    model = get_model(provide, groups=groups)
    return model, get_optimizer(model, {"lr": 1e-3} | optimizer_config)


def everything(model, optimizer):
    gpt = unwrap_model(model[0])
    tensors = [*gpt.parameters(), *gpt.buffers(), gpt.statistics.current_max_attn_logits]
    for inner in inner_optimizers(optimizer):
        for group in inner.param_groups:
            tensors += [*group["params"], torch.tensor(group.get("step", 0))]
        tensors += [value for state in inner.optimizer.state.values() for value in state.values()]
    return [tensor.detach().clone() for tensor in tensors]


def nan_on_rank_1(values, microbatch):
    return values * (math.nan if dist.get_rank() == 1 else 1)


@pytest.mark.ranks(2)
def test_a_step_that_is_not_taken_changes_nothing():
    uncounted = [m | {"labels": torch.full_like(m["labels"], -100)} for m in BATCH]
    for layout, options, optimizer_config in [
        (Layout(ep=2), BIAS | GLOBAL_AUX, {"clip_grad": 0.0}),
        (Layout(pp=2), BIAS | BF16, {}),
        (Layout(ep=2), BIAS | FP16, {"initial_loss_scale": 64}),
        (Layout(2), {}, {"clip_grad": 0.0}),
    ]:
        with create(layout, timeout=60) as groups:
            model, optimizer = with_statistics(groups, optimizer_config, **options)
            if not options:
                (optimizer,) = optimizer.chained_optimizers  # alone, it measures no norm
            first = train_step(model, optimizer, BATCH)
            assert not first.skipped
            assert first.grad_norm > 0
            assert unwrap_model(model[0]).statistics.replaced == 2
            before = everything(model, optimizer)

            assert train_step(model, optimizer, BATCH, loss_fn=nan_on_rank_1).skipped
            empty = train_step(model, optimizer, uncounted)
            assert (empty.skipped, empty.loss, empty.grad_norm, empty.tokens) == (True, 0, 0, 0)
            scales = [scaler.state_dict() for scaler in grad_scalers(optimizer)]
            with pytest.raises((KeyError, ConfigError), match="absent"):
                train_step(model, optimizer, BATCH, loss_fn=lambda _, given: given["absent"])
            assert [scaler.state_dict() for scaler in grad_scalers(optimizer)] == scales
            compute_log_probs(model, BATCH)
            torch.testing.assert_close(everything(model, optimizer), before, rtol=0, atol=0)
            assert not train_step(model, optimizer, BATCH).skipped


@pytest.mark.ranks(2)
def test_masked_tokens_are_zero_on_every_path():
    (plain,) = global_batch(0, ((2, 7),))
    plain["labels"] = plain["labels"].clamp(min=1)
    kept = torch.arange(7) < torch.tensor([[7], [4]])
    counted = kept & (torch.arange(7) > 1)
    masked = plain | {"attention_mask": kept, "labels": plain["labels"].masked_fill(~counted, -100)}

    def pair(logits, labels):
        return logits[..., :2]

    def nan_without_a_label(logits, labels):
        return logits[..., :2] * (labels / labels)[..., None]

    def squares(values, microbatch):
        assert not values[~counted].any()
        return values.square().view(2, 7, -1).sum(-1)

    with create(Layout(ranks=[dist.get_rank()])) as groups:
        (whole,) = compute_log_probs(build(groups)[0], [plain], output_fn=pair)
        weighted = [plain | {"loss_mask": counted}]
        expected = train_step(
            *build(groups), weighted, output_fn=pair, loss_fn=lambda v, _: v.square().sum(-1)
        )
    for layout in (Layout(cp=2), Layout(pp=2)):
        with create(layout, timeout=60) as groups:
            model, optimizer = build(groups)
            for microbatch, output_fn, mask in [
                (masked, nan_without_a_label, counted),
                ({"input_ids": plain["input_ids"], "attention_mask": kept}, pair, kept),
                (masked | {"labels": None}, pair, kept),
            ]:
                (found,) = compute_log_probs(model, [microbatch], output_fn=output_fn)
                assert not found[~mask].any()
                torch.testing.assert_close(found[mask], whole[mask], rtol=0, atol=1e-5)
            result = train_step(
                model, optimizer, [masked], output_fn=nan_without_a_label, loss_fn=squares
            )
            assert result.loss == pytest.approx(expected.loss, rel=1e-5)
            assert result.grad_norm == pytest.approx(expected.grad_norm, rel=1e-5)
            assert not train_step(model, optimizer, [masked], loss_fn=squares).skipped


@pytest.mark.ranks(2)
def test_each_step_has_its_own_metrics_and_one_of_two_shapes_stops_it():
    def reporting(metrics):
        return {"loss_fn": lambda values, _: (-values, metrics(values))}

    with create(Layout(2), timeout=60) as groups:
        (model, optimizer), rank = with_statistics(groups, {}), dist.get_rank()
        for by_rank, expected in [
            ([{"a": 1}, {"a": 3}], {"a": 2}),
            ([{"a": 5}, {"b": 7}], {"a": 5, "b": 7}),
            ([{}, {"b": 0}], {"b": 0}),
            ([{}, {}], {}),
        ]:
            options = reporting(lambda _, own=by_rank[rank]: own)
            assert train_step(model, optimizer, BATCH, **options).metrics == expected
        before = everything(model, optimizer)
        for _ in range(2):  # the second time, both shapes are known
            with pytest.raises(ConfigError, match="'a' is both per microbatch and token"):
                train_step(model, optimizer, BATCH, **reporting(lambda x: {"a": x if rank else 1}))
        torch.testing.assert_close(everything(model, optimizer), before, rtol=0, atol=0)
