"""Routers count each token of a step once, exactly, and nothing else."""

from unittest import mock

import pytest
import torch
import torch.distributed as dist
from megatron.core.distributed import finalize_model_grads
from megatron.core.transformer.moe.router import Router

from pgkit import ConfigError, Layout, ProcessGroupCollection
from pgkit.training import compute_log_probs, routers, train_step
from pgkit.training.routers import Routers
from pgkit.upstream.megatron.versions import MEGATRON
from tests.models import BF16, MOE, build, full_weights, global_batch, train
from tests.training.test_parity import ragged
from tests.training.test_skipped_steps import BIAS, FP16, GLOBAL_AUX

pytestmark = [pytest.mark.newest, pytest.mark.patches]
create = ProcessGroupCollection.create
RECOMPUTE = {"recompute_granularity": "full", "recompute_method": "uniform"}
RECOMPUTE["recompute_num_layers"] = 1


def counted(model, optimizer, batch, buffer="local_tokens_per_expert"):
    """Each router's total when Megatron comes to use it."""
    totals = []

    def finalize(*args, **kwargs):
        found = (module for module in model[0].modules() if isinstance(module, Router))
        totals.extend(int(getattr(router, buffer).double().sum()) for router in found)
        finalize_model_grads(*args, **kwargs)

    model[0].config.finalize_model_grads_func = finalize
    train_step(model, optimizer, batch)
    return set(totals)


def without(method):
    return mock.patch.object(Routers, method)


@pytest.mark.ranks(1)
def test_counts_are_exact_in_16_bits():
    batch, routed = global_batch(0, ((67, 23),) * 3), 67 * 23 * 3 * 2
    options = {"num_layers": 2} | BIAS | GLOBAL_AUX
    with create(Layout()) as groups:
        for precision in (BF16, FP16):
            built = build(groups, **options | precision)
            assert counted(*built, batch) == {routed}
            assert counted(*built, batch, "global_tokens_per_expert") == {routed}
            buffers = dict(build(groups, **options | precision)[0][0].module.named_buffers())
            assert {b.dtype for key, b in buffers.items() if "expert_bias" in key} == {torch.float}
        with without("keep_in_float32"), without("spared_by_casts"):
            built = build(groups, **options | BF16)
            assert (counted(*built, batch) == {routed}) == (MEGATRON >= (0, 20))
            assert counted(*built, batch, "global_tokens_per_expert") != {routed}


@pytest.mark.ranks(1)
def test_only_the_tokens_of_the_step_are_counted_and_only_once():
    batch = global_batch(0, ((2, 8), (1, 6), (1, 4)))
    batch[1]["attention_mask"] = torch.zeros(1, 6, dtype=torch.long)
    batch[2]["attention_mask"] = torch.tensor([[1, 1, 1, 0]])
    selective = {"recompute_granularity": "selective", "recompute_modules": ["moe"]}

    def after_other_passes(groups, **options):
        model, optimizer = build(groups, **BIAS | options)
        compute_log_probs(model, batch)
        with groups.activate():
            model[0](batch[0]["input_ids"].to(groups.device), None, None)
        return counted(model, optimizer, batch)

    with create(Layout()) as groups:
        for options in ({}, RECOMPUTE, selective):
            assert after_other_passes(groups, **options) == {19 * 2}
        for method in ("reset_counts", "begin_pass"):
            with without(method):
                assert min(after_other_passes(groups)) > 19 * 2
        with pytest.raises(ConfigError, match="all zeros"):
            train_step(*build(groups, **MOE | GLOBAL_AUX), batch)


@pytest.mark.ranks(2)
def test_the_z_loss_does_not_depend_on_which_rank_has_the_padding():
    def steps(layout, **options):
        with create(layout, timeout=60) as groups:
            built = build(groups, moe_z_loss_coeff=1.0, num_layers=2, **MOE | options)
            return train(*built, groups, [0], ragged)

    expected = steps(Layout(ranks=[dist.get_rank()]))
    torch.testing.assert_close(steps(Layout(cp=2)), expected, rtol=1e-5, atol=0)
    torch.testing.assert_close(steps(Layout(tp=2), **RECOMPUTE), expected, rtol=1e-5, atol=0)
    with without("begin_pass"):
        assert steps(Layout(cp=2))[0][1] != pytest.approx(expected[0][1], rel=1e-4)


def forms(lengths):
    """The same sequences as a microbatch each, as two packed rows, and as two padded batches."""
    apart = global_batch(0, [(1, length) for length in lengths])
    packed, padded = [], []
    for half in (apart[:2], apart[2:]):
        sizes = torch.tensor([0] + [each["labels"].size(1) for each in half])
        row = {key: torch.cat([each[key] for each in half], dim=1) for key in half[0]}
        packed.append(row | {"cu_seqlens": sizes.cumsum(0)})
        real = torch.arange(max(lengths) + 1).flip(0) < sizes[1:, None]
        rows = {key: torch.zeros_like(real).long().masked_scatter(real, row[key]) for key in row}
        padded.append(rows | {"attention_mask": real})
    return apart, packed, padded


def update(layout, microbatches, **options):
    """Of the routers and their biases. With so large an epsilon it follows the gradient's size."""
    with create(layout, timeout=60) as groups:
        model, optimizer = build(groups, eps=1e-3, **{"num_layers": 2} | MOE | options)
        before = full_weights(model, groups)
        train(model, optimizer, groups, [0], lambda _: microbatches)
        after = full_weights(model, groups)
        return {key: (after[key] - before[key]) * 1e3 for key in before if "router" in key}


@pytest.mark.ranks(2)
def test_seq_aux_loss_is_that_of_each_sequence_however_they_are_packed():
    apart, packed, padded = forms([9, 3, 4, 7, 1])
    balance = {"moe_router_load_balancing_type": "seq_aux_loss", "moe_aux_loss_coeff": 0.1}
    selective = {"recompute_granularity": "selective", "recompute_modules": ["moe"]}
    alone = Layout(ranks=[dist.get_rank()])
    expected = update(alone, apart, **balance)
    for layout, microbatches, options in (
        (alone, padded, {}),
        (Layout(tp=2), packed, RECOMPUTE),
        (Layout(cp=2), padded, {}),
        (Layout(2, ep=2), packed, {}),
        (Layout(pp=2), packed, selective),
    ):
        got = update(layout, microbatches, **balance | options)
        torch.testing.assert_close(got, expected, rtol=0, atol=2e-4)
    with mock.patch.object(routers, "_balances_sequences", return_value=False):
        got = update(alone, packed, **balance)
    assert all((got[key] - expected[key]).abs().max() > 0.01 for key in expected)


@pytest.mark.ranks(2)
def test_the_other_router_losses_and_the_bias_do_not_depend_on_packing_or_padding():
    _, packed, padded = forms([5] * 4)
    rows = [{key: each[key].view(2, 5) for key in ("input_ids", "labels")} for each in packed]
    kinds = {"moe_router_load_balancing_type": ["aux_loss", "global_aux_loss"]}
    options = BIAS | kinds | {"moe_aux_loss_coeff": [0.1, 0.1], "moe_z_loss_coeff": 0.1}
    expected = update(Layout(ranks=[dist.get_rank()]), rows, **options)
    for layout, microbatches in ((Layout(tp=2), padded), (Layout(cp=2), packed)):
        got = update(layout, microbatches, **options)
        torch.testing.assert_close(got, expected, rtol=0, atol=2e-4)
