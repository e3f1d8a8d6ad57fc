"""Every layout gives the single-rank answer."""

import functools

import pytest
import torch
import torch.distributed as dist
from hypothesis import Phase, assume, given, settings
from hypothesis import strategies as st

from pgkit import Layout, ProcessGroupCollection
from pgkit.models.record import sync_params
from pgkit.testing import layouts, run_ranks
from pgkit.training import compute_log_probs, get_optimizer, train_step
from tests.models import (
    BF16,
    DROPOUT,
    MOE,
    OVERLAP,
    SIZES,
    build,
    full_weights,
    global_batch,
    own_share,
    train,
)

AUX = MOE | {"moe_aux_loss_coeff": 0.1}
MODELS = {
    "dense": {},
    "dense without sp": {"sequence_parallel": False},
    "gpt2": {"gated_linear_unit": False, "add_bias_linear": True, "positions": "learned_absolute"},
    "qk norm and window": {"qk_layernorm": True, "normalization": "RMSNorm", "window_size": (3, 0)},
    "moe": AUX,
    "moe with biases": AUX | {"add_bias_linear": True},
    "moe with a shared expert": AUX | {"moe_shared_expert_intermediate_size": 16},
    "moe after dense layers": AUX | {"moe_layer_freq": [0, 0, 1, 1]},
    "moe per token": AUX | {"calculate_per_token_loss": True},
    "moe with expert bias": MOE
    | {"moe_router_enable_expert_bias": True, "moe_router_score_function": "sigmoid"},
}
DDP = {"plain": None, "overlap": OVERLAP, "replicated": {"use_distributed_optimizer": False}}
DDP["replicated overlap"] = DDP["replicated"] | {"overlap_grad_reduce": True, "bucket_size": 4000}
OVERLAP_P2P = {"overlap_p2p_comm": True, "batch_p2p_comm": False}
LENGTHS = ((1, 5), (2, 3), (1, 9), (1, 2), (3, 4), (1, 7), (1, 1))
slow = functools.partial(pytest.param, marks=pytest.mark.slow)
newest = functools.partial(pytest.param, marks=pytest.mark.newest)


def ragged(step):
    """Five microbatches, each of another length; one is packed, one padded and one masked."""
    batch = global_batch(step, ((1, 13), (2, 7), (1, 16), (3, 5), (1, 9)))
    batch[1]["attention_mask"] = torch.tensor([[0, 0, 1, 1, 1, 1, 1], [1, 1, 1, 0, 0, 0, 0]])
    batch[2]["cu_seqlens"] = [0, 3, 10, 16]
    batch[3]["loss_mask"] = torch.arange(15).view(3, 5) % 3 > 0
    return batch


def even(step):
    return global_batch(step, ((2, 16),) * 4)


def three_steps(layout, model, tied, ddp, batches, extra):
    with ProcessGroupCollection.create(layout, timeout=60) as groups:
        # One weight's first gradient is about 1e-8. With an eps of that size, Adam turns its
        # rounding into a fifth of an update, and later steps differ for that reason alone.
        built = build(groups, tied=tied, ddp=DDP[ddp], eps=1e-6, **MODELS[model] | extra)
        weights = full_weights(built[0], groups)
        steps = train(*built, groups, range(3), batches)
        sync_params(built[0])
        full_weights(built[0], groups)  # replicas must still be equal
        return weights if dist.get_rank() == 0 else None, steps


@functools.cache
def single_rank(model, tied, batches, layers):
    extra = {"num_layers": layers}
    return run_ranks(three_steps, 1, Layout(), model, tied, "replicated", batches, extra)[0]


def assert_parity(layout, model, tied=False, ddp="plain", batches=ragged, **extra):
    extra["num_layers"] = 4 if layout.pp > 1 else 2  # so that a stage may have several
    ranks = run_ranks(three_steps, layout.world_size, layout, model, tied, ddp, batches, extra)
    expected_weights, expected = single_rank(model, tied, batches, extra["num_layers"])
    weights, steps = ranks[0]
    torch.testing.assert_close(weights, expected_weights, rtol=0, atol=0)
    torch.testing.assert_close(steps, expected, rtol=1e-5, atol=0)
    assert all(other == steps for _, other in ranks)


@pytest.mark.parametrize(
    ("layout", "model", "options"),
    [
        (Layout(tp=2), "dense without sp", {}),
        (Layout(tp=4), "dense", {"tied": True}),
        (Layout(pp=2), "dense", {"batches": even}),
        (Layout(pp=4), "dense", {"tied": True}),
        newest(Layout(pp=2, vpp=2), "dense", {"tied": True}),
        (Layout(pp=2, vpp=2), "dense", {"batches": even, "ddp": "overlap"}),
        (Layout(pp=2, vpp=2), "dense", OVERLAP_P2P),
        (Layout(pp=2, vpp=2), "dense", OVERLAP_P2P | {"deallocate_pipeline_outputs": True}),
        (Layout(pp=2), "dense", {"deallocate_pipeline_outputs": True}),
        (Layout(cp=2), "dense", {}),
        (Layout(cp=3), "dense", {}),
        (Layout(2), "dense", {"ddp": "replicated overlap"}),
        newest(Layout(3), "dense", {"tied": True, "ddp": "overlap"}),
        (Layout(6), "dense", {}),  # one replica has no microbatch at all
        newest(Layout(tp=2, cp=2), "gpt2", {"tied": True}),
        (Layout(tp=2, cp=2), "qk norm and window", {}),
        (Layout(ep=2), "moe", {}),
        (Layout(expt_tp=2), "moe", {}),
        newest(Layout(tp=2, expt_tp=1), "moe", {}),
        (Layout(tp=2), "moe", {"use_cpu_initialization": True}),
        slow(Layout(tp=4, ep=4, expt_tp=1), "moe", {}),
        slow(Layout(tp=4, ep=4, expt_tp=1), "moe", {"ddp": "replicated"}),
        newest(Layout(tp=2, ep=2, expt_tp=1), "moe with biases", {}),
        (Layout(tp=2, ep=2), "moe with a shared expert", {"ddp": "overlap"}),
        newest(Layout(pp=2, ep=2), "moe after dense layers", {}),
        newest(Layout(tp=2, cp=2, ep=2), "moe per token", {}),
        newest(Layout(tp=2, ep=2, expt_tp=1), "moe with expert bias", {}),
        (Layout(ep=2), "moe", {"batches": even, "moe_token_dispatcher_type": "allgather"}),
        newest(Layout(8, tp=2, pp=2, vpp=2, cp=2, ep=2), "moe", {"tied": True, "ddp": "overlap"}),
        (
            Layout(tp=2, pp=2, ep=2, expt_tp=1),
            "moe",
            {"recompute_granularity": "full", "recompute_method": "block"}
            | {"recompute_num_layers": 1},
        ),
    ],
    ids=lambda value: "-".join(value) if isinstance(value, dict) else str(value),
)
def test_each_kind_of_parallelism(layout, model, options):
    assert_parity(layout, model, **options)


@pytest.mark.slow
@pytest.mark.parametrize("model", ["dense", "moe"])
@settings(max_examples=6, phases=[Phase.generate])  # shrinking would take minutes
@given(
    layout=st.sampled_from([8, 4]).flatmap(
        lambda size: layouts(
            world_size=size,
            sizes=SIZES,
            vary=("tp", "pp", "cp", "ep", "expt_tp", "vpp", "order", "ranks"),
        )
    ),
    tied=st.booleans(),
    ddp=st.sampled_from(list(DDP)),
)
def test_drawn_mixes(model, layout, tied, ddp):
    assume(layout.pp * (layout.vpp or 1) <= 4 and layout.dp < layout.world_size)
    experts_in_order = layout.order.index("tp") < layout.order.index("ep")
    assume(model == "dense" or experts_in_order or 1 in (layout.ep, layout.expt_tp))
    assert_parity(layout, model, tied, ddp)


FP16 = {"fp16": True, "params_dtype": torch.float16, "pipeline_dtype": torch.float16}
SCALING = {"lr": 1e-3, "initial_loss_scale": 1024, "loss_scale_window": 2, "hysteresis": 1}


def scaled_steps(layout, ddp, precision):
    """Five steps. In the third, one token's gradient overflows in fp16."""
    with ProcessGroupCollection.create(layout, timeout=60) as groups:
        model, _ = build(groups, num_layers=4, tied=True, ddp=DDP[ddp], **AUX, **precision)
        optimizer, steps, scales = get_optimizer(model, SCALING), [], []
        for step in range(5) if precision else (0, 1, 3, 4):
            batch = [each | {"weight": torch.ones(each["labels"].shape)} for each in even(step)]
            batch[0]["weight"][0, -1] = 1e6 if step == 2 else 1
            result = train_step(
                model, optimizer, own_share(batch, groups), loss_fn=lambda v, m: -v * m["weight"]
            )
            assert result.skipped == (step == 2)
            steps += [] if result.skipped else [(result.loss, result.grad_norm)]
            scales.append(optimizer.get_loss_scale().item())
        sync_params(model)
        full_weights(model, groups)  # replicas must still be equal
        return steps, scales


@pytest.mark.slow
@pytest.mark.ranks(4)
def test_fp16_with_loss_scaling_gives_the_single_rank_answer():
    single = Layout(ranks=[dist.get_rank()])
    in_fp32, _ = scaled_steps(single, "replicated", {})
    expected, _ = scaled_steps(single, "replicated", FP16)
    # fp16 keeps three digits, and each layout rounds its own partial sums.
    torch.testing.assert_close(expected, in_fp32, rtol=5e-3, atol=0)
    for layout, ddp in (
        (Layout(4, tp=2, ep=2, expt_tp=1), "replicated"),
        (Layout(pp=2, vpp=2, cp=2, ep=2), "overlap"),
    ):
        steps, scales = scaled_steps(layout, ddp, FP16)
        assert scales == [1024, 2048, 1024, 1024, 2048]
        torch.testing.assert_close(steps, expected, rtol=5e-3, atol=0)


def pipeline_sweep(layout, round_size):
    options = {"num_layers": 8, "microbatch_group_size_per_vp_stage": round_size}
    with ProcessGroupCollection.create(layout, timeout=60) as groups:
        built = build(groups, **options)
        return train(*built, groups, [1, 2, 4, 7], lambda n: global_batch(n, LENGTHS[:n]))


@pytest.mark.slow
def test_interleaved_pipelines_take_any_number_of_microbatches_of_any_length():
    (expected,) = run_ranks(pipeline_sweep, 1, Layout(), None)
    for layout, round_size in (
        (Layout(pp=2, vpp=2), None),
        (Layout(pp=2, vpp=4), 3),
        (Layout(pp=4, vpp=2), None),
    ):
        steps = run_ranks(pipeline_sweep, layout.world_size, layout, round_size)[0]
        torch.testing.assert_close(steps, expected, rtol=1e-5, atol=0)


def log_probs(layout):
    with ProcessGroupCollection.create(layout) as groups:
        model, _ = build(groups, num_layers=4, **AUX, **DROPOUT)
        values = compute_log_probs(model, own_share(ragged(0), groups))
        assert model[0].training
        return groups.dp.rank(), values


@pytest.mark.newest
def test_log_probabilities_reach_every_rank_and_ignore_dropout():
    ((_, expected),) = run_ranks(log_probs, 1, Layout())
    for layout in (Layout(tp=2, cp=2), Layout(pp=2, vpp=2, ep=2)):
        for replica, values in run_ranks(log_probs, 4, layout):
            torch.testing.assert_close(values, expected[replica :: layout.dp], rtol=1e-5, atol=0)


ACTOR = {"seed": 1, **AUX, **DROPOUT}
CRITIC = {"seed": 2, "num_layers": 6, "ddp": OVERLAP, **AUX, **DROPOUT, **BF16}


def interleaved(*jobs):
    runs = []
    for layout, options in jobs:
        if dist.get_rank() in layout.ranks:
            groups = ProcessGroupCollection.create(layout)
            runs.append((groups, build(groups, **options), []))
    for step in range(3):
        for groups, built, results in runs:
            results += train(*built, groups, [step], even)
    return [results for _, _, results in runs]


@pytest.mark.slow
@pytest.mark.newest
def test_two_collections_in_one_process_each_equal_their_solo_run():
    actor, critic = (Layout(tp=2, ep=2, expt_tp=1), ACTOR), (Layout(pp=2), CRITIC)
    solo = [run_ranks(interleaved, 2, job)[0][0] for job in (actor, critic)]
    assert run_ranks(interleaved, 2, actor, critic) == [solo] * 2

    elsewhere = (Layout(pp=2, ranks=[2, 3]), CRITIC)
    assert run_ranks(interleaved, 4, actor, elsewhere) == [solo[:1]] * 2 + [solo[1:]] * 2


@pytest.mark.cuda
@pytest.mark.parametrize("layout", [Layout(), Layout(tp=2, ep=2, expt_tp=1), Layout(pp=2, vpp=2)])
def test_gpus_give_the_single_gpu_answer(layout):
    options = ("moe", True, "overlap", ragged, {"num_layers": 4})
    expected = run_ranks(three_steps, 1, Layout(), *options, backend="nccl")[0][1]
    steps = run_ranks(three_steps, layout.world_size, layout, *options, backend="nccl")[0][1]
    torch.testing.assert_close(steps, expected, rtol=1e-5, atol=0)
