import itertools
import math
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from hypothesis import given
from hypothesis import strategies as st
from megatron.core import tensor_parallel
from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig
from megatron.core.distributed import finalize_model_grads as finalize
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
from megatron.core.optimizer_param_scheduler import OptimizerParamScheduler
from megatron.core.pipeline_parallel import get_forward_backward_func

from pgkit import ConfigError, Layout, ProcessGroupCollection
from pgkit.training import (
    compute_log_probs,
    get_model,
    get_optimizer,
    register_pre_decoder_hook,
    schedule,
    train_step,
    unwrap_model,
)
from pgkit.training.microbatch import read_microbatch
from pgkit.training.options import StepOptions
from pgkit.training.placement import Placement, Split
from tests.collections.helpers import init_mpu
from tests.models import (
    MOE,
    OVERLAP,
    VOCAB,
    build,
    full_weights,
    global_batch,
    own_share,
    provider,
    tiny_config,
    train,
)

create = ProcessGroupCollection.create


def close(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=1e-5, atol=0)


def stock_steps(groups, weights, config, steps):
    """Megatron's own layers, DDP, optimizer and schedule, with nothing from pgkit.training."""
    gpt = GPTModel(
        config,
        get_gpt_layer_local_spec(config.num_moe_experts),
        VOCAB,
        64,
        pre_process=groups.pp.rank() == 0,
        post_process=groups.pp.rank() == groups.pp.size() - 1,
        position_embedding_type="rope",
        pg_collection=groups,
    )
    gpt.load_state_dict(weights)
    ddp_config = DistributedDataParallelConfig(use_distributed_optimizer=True)
    model = DistributedDataParallel(config, ddp_config, gpt, pg_collection=groups)
    optimizer_config = OptimizerConfig(lr=1e-3, use_distributed_optimizer=True)
    optimizer = get_megatron_optimizer(
        optimizer_config, [model], use_gloo_process_groups=False, pg_collection=groups
    )
    # It is the scheduler that gives each parameter group its own weight decay.
    OptimizerParamScheduler(optimizer, 1e-3, 1e-3, 0, 0, 9, "constant", 0.01, 0.01, 9, "constant")
    config.finalize_model_grads_func = finalize

    def forward(batches, model):
        batch = next(batches)
        losses = model(batch["input_ids"], None, None, labels=batch["labels"])
        return losses, lambda losses: (losses.mean(), losses.mean().item())

    for step in steps:
        model.zero_grad_buffer()
        optimizer.zero_grad()
        batches = own_share(global_batch(step), groups)
        losses = get_forward_backward_func()(
            forward_step_func=forward,
            data_iterator=iter(batches),
            model=[model],
            num_microbatches=len(batches),
            seq_length=16,
            micro_batch_size=2,
        )
        loss = torch.tensor(sum(losses) / 4 / groups.tp.size(), dtype=torch.float64)
        dist.all_reduce(loss)
        yield float(loss), float(optimizer.step()[1])


@pytest.mark.newest
@pytest.mark.ranks(4)
@pytest.mark.parametrize("layout", [Layout(tp=2, pp=2, ep=2, expt_tp=1), Layout(4, ep=2)], ids=str)
def test_stock_megatron_runs_on_a_cpu_and_train_step_agrees_with_it(layout):
    options = MOE | {"moe_aux_loss_coeff": 0.1}
    with create(layout) as groups:
        model, optimizer = build(groups, **options)
        with groups.activate():
            weights = unwrap_model(model[0]).state_dict()
            expected = list(stock_steps(groups, weights, tiny_config(layout, **options), range(2)))
        close(train(model, optimizer, groups, range(2)), expected)


@pytest.mark.newest
@pytest.mark.ranks(2)
def test_a_script_that_only_initialises_mpu():
    layout = Layout(pp=2, vpp=2)
    with create(layout) as groups:
        expected = train(*build(groups, seed=5, tied=True), groups, range(2))
    init_mpu(layout)
    torch.manual_seed(5 + dist.get_rank())
    provide = provider(tiny_config(layout), tied=True)
    model = get_model(lambda pre_process, post_process, vp_stage: provide(
        pre_process, post_process, vp_stage
    ))  # fmt: skip
    optimizer = get_optimizer(model, {"lr": 1e-3})
    results = [train_step(model, optimizer, global_batch(step)) for step in range(2)]
    assert [(result.loss, result.grad_norm) for result in results] == expected


def cuts(step):
    """The same four sequences, cut into microbatches in five ways."""
    single = global_batch(step, ((1, 3), (1, 8), (1, 5), (1, 8)))
    lengths = [3, 8, 5, 8]
    packed = {key: torch.cat([m[key] for m in single], dim=1) for key in single[0]}
    right = {k: torch.cat([pad(m[k], 0, 8) for m in single]) for k in single[0]}
    left = {k: torch.cat([pad(m[k], 8, 0) for m in single]) for k in single[0]}
    restarts = torch.cat([torch.arange(length) for length in lengths])[None]
    return [
        single,
        [packed | {"cu_seqlens": torch.tensor([0, *itertools.accumulate(lengths)])}],
        [packed | {"position_ids": restarts}],
        [left | {"attention_mask": left["labels"] >= 0}],
        [right | {"input_ids": right["input_ids"].clamp(min=0)}],  # padded, with labels of -100
    ]


def pad(row, left, right):
    extra = max(left, right) - row.size(1)
    return torch.nn.functional.pad(row, (extra, 0) if left else (0, extra), value=-100)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("positions", ["rope", "learned_absolute"])
def test_the_loss_does_not_depend_on_how_the_batch_is_cut_or_packed(positions):
    with create(Layout(cp=2)) as groups:
        results = [
            train_step(*build(groups, positions=positions), microbatches)
            for microbatches in cuts(0)
        ]
        for result in results:
            assert result.tokens == 24
            close((result.loss, result.grad_norm), (results[0].loss, results[0].grad_norm))

        model, optimizer = build(groups, positions=positions)
        single, packed, _, left, _ = cuts(0)
        expected = torch.cat(compute_log_probs(model, single), dim=1)
        close(compute_log_probs(model, packed)[0], expected)
        padded = compute_log_probs(model, left)[0]
        close(padded[padded != 0][None], expected)
        close(-float(expected.mean()), results[0].loss)
        joined = [{key: packed[0][key] for key in ("input_ids", "labels")}]
        assert abs(train_step(model, optimizer, joined).loss - results[0].loss) > 1e-3


def policy_loss(log_probs, microbatch):
    """It looks at whole sequences, as sequence-level RL losses do."""
    return -(log_probs.mean(1, keepdim=True).exp() * microbatch["advantages"]).expand_as(log_probs)


def first_logit(logits, labels):
    return tensor_parallel.gather_from_tensor_model_parallel_region(logits)[..., 0]


@pytest.mark.ranks(4)
def test_a_users_loss_matches_plain_autograd():
    batch = global_batch(0, ((2, 7), (1, 10)))
    for microbatch in batch:
        microbatch["advantages"] = microbatch["labels"][:, :1] / 10.0
    with create(Layout(ranks=[dist.get_rank()])) as groups, groups.activate():
        groups.rng.seed(7)
        (gpt,) = get_model(provider(tiny_config(Layout())), wrap_with_ddp=False)
        logits = [gpt(m["input_ids"].to(groups.device), None, None).cpu() for m in batch]
        picked = [
            x.log_softmax(-1).gather(-1, m["labels"][..., None])
            for x, m in zip(logits, batch, strict=True)
        ]
        loss = sum(policy_loss(x[..., 0], m).sum() for x, m in zip(picked, batch, strict=True)) / 24
        loss.backward()
        norm = math.hypot(*(float(p.grad.norm()) for p in gpt.parameters()))

    for layout, loss_fn in (
        (Layout(tp=2, cp=2), policy_loss),
        (Layout(4, pp=2), lambda *inputs: policy_loss(*inputs).mean()),
    ):
        with create(layout) as groups:
            model, optimizer = build(groups)
            own = own_share(batch, groups)
            values = compute_log_probs(model, own, output_fn=first_logit)
            expected = own_share([x[..., 0].detach() for x in logits], groups)
            torch.testing.assert_close(values, expected, rtol=0, atol=1e-5, check_device=False)
            result = train_step(model, optimizer, own, loss_fn=loss_fn)
            close((result.loss, result.grad_norm), (loss.item(), norm))


@pytest.mark.ranks(4)
def test_bad_input_on_one_rank_raises_on_all_and_costs_nothing():
    rank = dist.get_rank()
    ids = torch.ones(1, 4, dtype=torch.long)
    good = {"input_ids": ids, "labels": ids}
    with create(Layout(4, pp=2), timeout=60) as groups:
        expected = train(*build(groups, ddp=OVERLAP), groups, range(2))
        model, optimizer = build(groups, ddp=OVERLAP)
        steps = train(model, optimizer, groups, [0])
        for message, bad in [
            ("no 'labels'", [{"input_ids": ids}]),
            ("is a dict", good),
            ("it is a Tensor", [ids]),
            (r"Microbatch 1 .* shape \[4\]", [good, good | {"input_ids": ids[0]}]),
            (r"labels has shape \[1, 3\]", [good | {"labels": ids[:, 1:]}]),
            ("dtype torch.float32", [good | {"input_ids": ids.float()}]),
            ("input_ids holds 64.*0 to 63", [good | {"input_ids": ids * VOCAB}]),
            ("labels holds -1", [good | {"labels": -ids}]),
            ("negative or non-finite", [good | {"loss_mask": ids * math.nan}]),
            (r"cu_seqlens is \[0, 3\]", [good | {"cu_seqlens": [0, 3]}]),
            ("position_ids skip", [good | {"position_ids": ids.cumsum(1) * 2}]),
            ("different shapes", [good, good]),
        ]:
            with pytest.raises(ConfigError, match=message):
                train_step(model, optimizer, bad if rank == 2 else [good])
        with pytest.raises(ConfigError, match="No rank passed"):
            train_step(model, optimizer, [])
        with pytest.raises(ConfigError, match=r"The loss is \[4\]"):
            train_step(model, optimizer, [good], loss_fn=lambda values, _: values[0])
        with pytest.raises(ConfigError, match=r"output_fn returned \[\]"):
            compute_log_probs(model, [good], output_fn=lambda logits, _: logits.sum())
        with pytest.raises(KeyError if rank == 3 else ConfigError, match="advantages"):
            train_step(model, optimizer, [good] * (rank % 2), loss_fn=policy_loss)
        assert steps + train(model, optimizer, groups, [1]) == expected


@pytest.mark.ranks(2)
def test_what_moe_layers_cannot_take_is_refused_on_every_rank():
    uneven = global_batch(0, ((1, 8), (1, 4), (1, 4)))
    for layout, options, message in [
        (Layout(ep=2), {"moe_token_dispatcher_type": "allgather"}, "Use 'alltoall'"),
        (Layout(tp=2), {"sequence_parallel": False}, "needs sequence_parallel=True"),
    ]:
        with create(layout) as groups, pytest.raises(ConfigError, match=message):
            train_step(*build(groups, **MOE | options), own_share(uneven, groups))


@pytest.mark.ranks(2)
def test_fp16_skips_overflowing_steps_and_unscales_the_rest():
    half = {"fp16": True, "params_dtype": torch.float16, "pipeline_dtype": torch.float16}
    options = MOE | {"moe_aux_loss_coeff": 1.0}
    with create(Layout(pp=2)) as groups:
        batch = global_batch(0, ((1, 8),) * 2)
        expected = train_step(*build(groups, **options), batch)
        model, _ = build(groups, **options, **half)
        optimizer = get_optimizer(model, {"lr": 1e-3, "initial_loss_scale": 2**32})
        before = full_weights(model, groups)
        overflowed = train_step(model, optimizer, batch)
        assert overflowed.skipped
        assert math.isnan(overflowed.grad_norm)
        torch.testing.assert_close(full_weights(model, groups), before, rtol=0, atol=0)
        result = train_step(model, get_optimizer(model, {"lr": 1e-3, "loss_scale": 64}), batch)
        assert not result.skipped
        assert result.grad_norm == pytest.approx(expected.grad_norm, rel=1e-2)  # fp16's own error


@pytest.mark.newest
@pytest.mark.ranks(2)
def test_a_pre_decoder_hook_acts_on_every_stage_until_it_is_removed():
    def add_one(hidden):
        return hidden + torch.linspace(0, 1, 32)

    batch = global_batch(0, ((1, 8), (1, 5)))
    with create(Layout(ranks=[dist.get_rank()])) as groups:
        plain = train_step(*build(groups, num_layers=4), batch)
        model, optimizer = build(groups, num_layers=4)
        for layer in unwrap_model(model[0]).decoder.layers:  # each is a chunk's first below
            layer.forward = lambda hidden_states, stock=layer.forward, **rest: stock(
                add_one(hidden_states), **rest
            )
        expected = train_step(model, optimizer, batch)
    with create(Layout(pp=2, vpp=2)) as groups:
        model, optimizer = build(groups)
        seen = []
        register_pre_decoder_hook(model, lambda chunk, hidden: seen.append(chunk.vp_stage))
        register_pre_decoder_hook(model, lambda chunk, hidden: add_one(hidden))
        result = train_step(model, optimizer, batch)
        assert sorted(seen) == [0, 0, 1, 1]
        close((result.loss, result.grad_norm), (expected.loss, expected.grad_norm))

        model, optimizer = build(groups)
        register_pre_decoder_hook(model, lambda chunk, hidden: add_one(hidden)).remove()
        close(train_step(model, optimizer, batch).loss, plain.loss)
        assert abs(plain.loss - expected.loss) > 1e-3


@given(
    st.lists(st.integers(1, 9), min_size=1, max_size=4),
    st.integers(1, 4),
    st.integers(1, 3),
    st.booleans(),
)
def test_every_token_is_placed_on_exactly_one_rank(lengths, cp_size, sp_size, packed):
    shape = (1, sum(lengths)) if packed else (len(lengths), lengths[0])
    ids = torch.arange(1, math.prod(shape) + 1).view(shape)
    given_batch = {"input_ids": ids, "labels": ids + 1}
    if packed:
        given_batch["cu_seqlens"] = [0, *itertools.accumulate(lengths)]
    microbatch = read_microbatch(given_batch, None, StepOptions())
    placements = [Placement.of(microbatch, Split(cp_size, r, sp_size)) for r in range(cp_size)]
    assert sum(p.put_back(p.pick(ids, fill=-5), ids.shape) for p in placements).equal(ids)
    assert len({p.index.shape for p in placements}) == 1
    assert placements[0].index.size(1) % sp_size == 0
    assert placements[0].padded == any(p.is_padding.any() for p in placements)


@pytest.mark.newest
@pytest.mark.patches
@pytest.mark.ranks(2)
def test_unbatched_messages_between_two_stages_stay_in_the_collection():
    def steps(**options):
        with create(Layout(pp=2, vpp=2), timeout=60) as groups:
            built = build(groups, **options)
            with (
                mock.patch.object(dist, "isend", wraps=dist.isend) as sends,
                mock.patch.object(dist, "irecv", wraps=dist.irecv) as receives,
            ):
                results = train(*built, groups, [0], lambda step: cuts(step)[0])
                compute_log_probs(built[0], cuts(0)[0])
        return results, {call.kwargs["group"] for call in sends.mock_calls + receives.mock_calls}

    unbatched = {"batch_p2p_comm": False, "overlap_p2p_comm": True}
    found, used = steps(**unbatched)
    assert len(used) == 2
    assert dist.group.WORLD not in used
    with mock.patch.object(schedule, "sends_on_the_world", return_value=False):
        expected, used = steps(**unbatched)
    assert dist.group.WORLD in used
    assert found == expected
