"""Steps on partly frozen models, and steps that go wrong."""

import math

import pytest
import torch
import torch.distributed as dist

from pgkit import ConfigError, Layout, ProcessGroupCollection
from pgkit.training import compute_log_probs, get_model, get_optimizer, train_step
from tests.models import build, full_weights, global_batch, provider, tiny_config
from tests.training.test_parity import MODELS

pytestmark = pytest.mark.newest
create = ProcessGroupCollection.create
SHAPES = ((2, 8), (1, 6))


def steps(layout, change, step_options=None, tied=False, **options):
    """Two steps of a model that `change(chunk)` has had its way with."""

    def provide(**arguments):
        chunk = provider(tiny_config(layout, **options), tied=tied)(**arguments)
        change(chunk)
        return chunk

    with create(layout, timeout=60) as groups:
        groups.rng.seed(1)
        model = get_model(provide, groups=groups)
        optimizer = get_optimizer(model, {"lr": 1e-3})
        batches = (global_batch(step, SHAPES) for step in range(2))
        results = [train_step(model, optimizer, batch, **step_options or {}) for batch in batches]
        return [(result.loss, result.grad_norm) for result in results]


def alone():
    return Layout(ranks=[dist.get_rank()])


def freeze_embedding(chunk):
    if chunk.pre_process:
        chunk.embedding.requires_grad_(False)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("tied", [False, True])
def test_a_frozen_embedding_under_a_pipeline_and_recompute(tied):
    expected = steps(alone(), freeze_embedding, tied=tied)
    recompute = {"recompute_method": "uniform", "recompute_num_layers": 1}
    found = steps(
        Layout(pp=2), freeze_embedding, tied=tied, recompute_granularity="full", **recompute
    )
    torch.testing.assert_close(found, expected, rtol=1e-5, atol=0)


def masked_mean(log_probs, microbatch):
    return -(log_probs * microbatch["loss_mask"]).sum() / microbatch["loss_mask"].sum()


@pytest.mark.ranks(2)
def test_a_nan_on_uncounted_tokens_is_harmless_and_any_other_skips_the_step():
    batch = global_batch(0, SHAPES)
    batch[0]["loss_mask"], batch[1]["loss_mask"] = torch.ones(2, 8), torch.zeros(1, 6)
    with create(Layout(pp=2)) as groups:
        expected = train_step(*build(groups), batch[:1])
        model, optimizer = build(groups)
        before = full_weights(model, groups)
        spoilt = train_step(model, optimizer, batch, loss_fn=lambda values, _: values * math.nan)
        assert spoilt.skipped
        torch.testing.assert_close(full_weights(model, groups), before, rtol=0, atol=0)
        result = train_step(model, optimizer, batch, loss_fn=masked_mean)
        assert not result.skipped
        assert result.grad_norm == pytest.approx(expected.grad_norm, rel=1e-5)


@pytest.mark.ranks(2)
def test_an_error_on_one_context_rank_reaches_the_other_and_moves_no_expert_bias():
    def fails_on_rank_1(logits, labels):
        return logits[..., [0, 999][dist.get_rank()]]

    with create(Layout(cp=2), timeout=60) as groups:
        model, optimizer = build(groups, **MODELS["moe with expert bias"])
        before = full_weights(model, groups)
        with pytest.raises([ConfigError, IndexError][dist.get_rank()], match="999"):
            train_step(model, optimizer, global_batch(0, SHAPES), output_fn=fails_on_rank_1)
        torch.testing.assert_close(full_weights(model, groups), before, rtol=0, atol=0)


@pytest.mark.ranks(2)
def test_training_goes_on_after_log_probabilities_in_inference_mode():
    batch = global_batch(0, SHAPES)
    with create(Layout(tp=2)) as groups:
        model, optimizer = build(groups)
        with torch.inference_mode():
            log_probs = torch.cat([row.flatten() for row in compute_log_probs(model, batch)])
        loss = train_step(model, optimizer, batch).loss
        assert loss == pytest.approx(-log_probs.mean().item(), rel=1e-5)
