"""`forward_backward` and `optimizer_step`, and the forms of a loss."""

import copy

import pytest
import torch
import torch.distributed as dist

from pgkit import ConfigError, Layout, ProcessGroupCollection, checkpoint
from pgkit.models.record import sync_params
from pgkit.testing import run_ranks
from pgkit.training import (
    compute_log_probs,
    forward_backward,
    get_model,
    get_optimizer,
    optimizer_step,
    train_step,
    wrap_model,
)
from pgkit.witness import install_witness
from tests.models import (
    MOE,
    OVERLAP,
    build,
    full_weights,
    global_batch,
    own_share,
    provider,
    tiny_config,
)

BIAS = MOE | {"moe_router_enable_expert_bias": True, "moe_router_score_function": "sigmoid"}
FP16 = {"fp16": True, "params_dtype": torch.float16, "pipeline_dtype": torch.float16}
SHAPES = ((2, 8),) * 4


def weights(model, groups):
    sync_params(model)
    return full_weights(model, groups)


def both_forms(layout, options):
    """Sums add up, so two calls are one step on both batches. The forms also take turns."""
    with ProcessGroupCollection.create(layout, timeout=60) as groups:
        whole, halves = build(groups, **options), build(groups, **options)
        for step in range(4):
            batch = own_share(global_batch(step, SHAPES), groups)
            expected = train_step(*whole, batch, reduction="sum")
            if step == 2:
                train_step(*halves, batch, reduction="sum")
                continue
            first = forward_backward(*halves, batch[:1], reduction="sum")
            compute_log_probs(halves[0], batch)
            second = forward_backward(*halves, batch[1:], reduction="sum")
            update = optimizer_step(*halves)
            found = (first.loss + second.loss, update.grad_norm, first.tokens + second.tokens)
            assert found == pytest.approx((expected.loss, expected.grad_norm, 64), rel=1e-5)
        torch.testing.assert_close(weights(halves[0], groups), weights(whole[0], groups))


@pytest.mark.newest
@pytest.mark.parametrize(
    ("layout", "options"),
    [
        (Layout(4, pp=2, vpp=2), {"ddp": OVERLAP, "tied": True}),
        (Layout(4, tp=2, ep=2), BIAS),
        (Layout(2, optimizer_instances=2), {"ddp": OVERLAP}),
    ],
    ids=str,
)
def test_the_halves_make_a_step(layout, options):
    run_ranks(both_forms, layout.world_size, layout, options)


@pytest.mark.ranks(2)
def test_pending_gradients_are_never_lost_in_silence(tmp_path):
    with ProcessGroupCollection.create(Layout(pp=2), timeout=60) as groups:
        trained, batch = build(groups, **BIAS), global_batch(0, SHAPES)
        model, optimizer = trained
        before, expected = weights(model, groups), train_step(*build(groups, **BIAS), batch)
        with pytest.raises(ConfigError, match="No gradients are pending"):
            optimizer_step(*trained)

        forward_backward(*trained, global_batch(1, SHAPES))
        with pytest.raises(ZeroDivisionError if dist.get_rank() else ConfigError):
            forward_backward(*trained, batch, loss_fn=lambda *_: 1 / 0)
        with pytest.raises(ConfigError, match=r"failed after.*zero_grad"):
            optimizer_step(*trained)
        optimizer.zero_grad()
        torch.testing.assert_close(weights(model, groups), before, rtol=0, atol=0)

        forward_backward(*trained, batch)
        with pytest.raises(ConfigError, match="would discard the pending"):
            train_step(*trained, batch)
        with pytest.raises(ConfigError, match=r"in place of optimizer\.step"):
            optimizer.step()
        with pytest.raises(ConfigError, match="no 'labels'"):
            forward_backward(*trained, [{"input_ids": batch[0]["input_ids"]}])
        assert optimizer_step(*trained).grad_norm == pytest.approx(expected.grad_norm, rel=1e-6)

        checkpoint.save_checkpoint(tmp_path, 1, *trained)
        forward_backward(*trained, batch)
        checkpoint.load_checkpoint(tmp_path, *trained)
        forward_backward(*trained, batch)
        if dist.get_rank():
            optimizer.zero_grad()
        with pytest.raises(ConfigError, match="only some of them have dropped"):
            forward_backward(*trained, batch)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("options", [BIAS, FP16], ids=["expert bias", "fp16"])
def test_a_nan_in_any_call_skips_the_step_and_the_witness_knows(options):
    with ProcessGroupCollection.create(Layout(2), timeout=60) as groups:
        groups.rng.seed(1)
        provide = provider(tiny_config(groups.layout, **options))
        chunks = get_model(provide, wrap_with_ddp=False, groups=groups)
        witness, model = install_witness(chunks, 16), wrap_model(chunks)
        optimizer = get_optimizer(model, {"lr": 1e-3, "initial_loss_scale": 64})

        def call(factor):
            own = witness.allocate(2, optimizer=optimizer)[groups.dp.rank()]
            batch = [global_batch(own)[0] | {"witness_ids": torch.full((2, 16), own)}]
            forward_backward(model, optimizer, batch, loss_fn=lambda values, _: values * factor)

        before = copy.deepcopy(dict(chunks[0].state_dict()))
        for factor in (torch.nan, -1):
            call(factor)
        assert optimizer_step(model, optimizer).skipped
        for name, value in chunks[0].state_dict().items():
            assert value is None or "witness" in name or value.equal(before[name]), name
        for factor in (-1, -1):
            call(factor)
        assert not optimizer_step(model, optimizer).skipped
        assert witness.audit(range(4, 8)).ok
        assert not witness.audit().ok


@pytest.mark.ranks(2)
def test_a_loss_for_each_pair_or_sequence_is_a_mean_over_them():
    def margins(values, _):
        return -torch.nn.functional.logsigmoid(values[0].sum() - values[1].sum())

    def by_sequence(values, microbatch):
        sums = torch.segment_reduce(values[0], "sum", offsets=microbatch["cu_seqlens"])
        return sums.square(), {"sum": sums}

    with ProcessGroupCollection.create(Layout(2)) as groups:
        model, _ = build(groups)
        still = model, get_optimizer(model, {"lr": 0.0})
        pairs = global_batch(0, ((2, 3), (2, 12), (2, 7)))
        expected = torch.stack([margins(v, None) for v in compute_log_probs(model, pairs)])
        for reduction, loss in (("sequence_mean", expected.mean()), ("sum", expected.sum())):
            own = own_share(pairs, groups)
            result = train_step(*still, own, loss_fn=margins, reduction=reduction)
            assert result.loss == pytest.approx(loss.item(), rel=1e-5)

        packed = global_batch(0, ((1, 9), (1, 4)))
        for microbatch, bounds in zip(packed, ([0, 2, 9, 9], [0, 4]), strict=True):
            microbatch["cu_seqlens"] = torch.tensor(bounds)
        first, second = compute_log_probs(model, packed)
        sums = torch.stack([first[0, :2].sum(), first[0, 2:].sum(), second.sum()])
        squares = sums.square()
        for reduction, loss in (("sequence_mean", squares.mean()), ("sum", squares.sum())):
            own = own_share(packed, groups)
            result = train_step(*still, own, loss_fn=by_sequence, reduction=reduction)
            assert result.loss == pytest.approx(loss.item(), rel=1e-5)
            assert result.metrics == pytest.approx({"sum": sums.mean().item()}, rel=1e-5)


ROUTES = torch.tensor([0, 1]).expand(2, 8, 4, 2)


@pytest.mark.ranks(2)
def test_a_bad_option_on_one_rank_is_named_on_all():
    def metric(value):
        return {"loss_fn": lambda values, _: (-values, {"kl": value(values)})}

    cases = [
        ({"temperature": 0}, {}, "temperature=0 "),
        ({"temperature": "hot"}, {}, "temperature='hot'"),
        ({"reduction": "token-mean"}, {}, "Did you mean 'token_mean'"),
        ({"reduction": "sum"}, {}, "different entropy, routing or reduction"),
        ({"entropy": True, "output_fn": min}, {}, "entropy=True applies to log-probabilities"),
        ({}, {"temperature": torch.ones(3)}, r"temperature has shape \[3\]"),
        ({}, {"temperature": torch.tensor([1, -2.0])}, "temperature holds -2.0"),
        ({}, {"temperature": 2}, "different labels, loss_mask, temperature"),
        ({}, {"routed_experts": ROUTES[:, :, :3]}, r"which is \[2, 8, 4, 2\]"),
        ({}, {"routed_experts": ROUTES * 0}, r"\[0, 0, 0\] is \[0, 0\]. Give 2 different"),
        ({}, {"routed_experts": ROUTES * 4}, "experts from 0 to 3"),
        ({}, {"routed_experts": ROUTES}, "different shapes or routed_experts"),
        (metric(lambda _: "high"), {}, "The metric 'kl' is str"),
        (metric(lambda values: values[0]), {}, r"The metric 'kl' is \[8\]"),
    ]
    with ProcessGroupCollection.create(Layout(cp=2), timeout=60) as groups:
        model = MOE | {"num_layers": 4}
        trained, (microbatch,) = build(groups, **model), global_batch(0, SHAPES[:1])
        for options, keys, message in cases:
            options, keys = (options, keys) if dist.get_rank() else ({}, {})
            with pytest.raises(ConfigError, match=message):
                train_step(*trained, [microbatch | keys], **options)
        spelled = train_step(*trained, [microbatch], temperature="0.5", entropy="false")
        assert spelled == train_step(*build(groups, **model), [microbatch | {"temperature": 0.5}])
        with pytest.raises(ConfigError, match="routing=True needs a model with experts"):
            compute_log_probs(build(groups)[0], [microbatch], routing=True)
