"""What arrives, on real models."""

import pytest
import torch
import torch.distributed as dist
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from megatron.core import parallel_state

from benchmarks.reshard import peak_bytes
from pgkit import Layout, ProcessGroupCollection
from pgkit.models.record import sync_params
from pgkit.reshard import Resharder
from pgkit.testing import layouts, run_ranks
from pgkit.training import load_megatron_param_and_grad, offload_megatron_param_and_grad
from tests import models
from tests.reshard.sides import Built, assert_same, bare, resharder, side, weights

EXPERT_BIAS = {"moe_router_enable_expert_bias": True, "moe_router_score_function": "sigmoid"}
KINDS = {
    "dense": {"add_bias_linear": True, "positions": "learned_absolute"},
    "tied": {"tied": True, "qk_layernorm": True},
    "moe": models.MOE | {"moe_shared_expert_intermediate_size": 16},
    "mixed": models.MOE | {"moe_layer_freq": [0, 1, 1, 0]},
}


def check_move(source_layout, target_layout, options):
    options = options | {"num_layers": 4}
    with side(source_layout, seed=1, **options) as a, side(target_layout, seed=2, **options) as b:
        expected = weights(a)
        assert not weights(b)["embedding.word_embeddings.weight"].equal(
            expected["embedding.word_embeddings.weight"]
        )
        if a.model or b.model:  # a bystander makes no call
            with resharder(a, b, bucket_bytes=20_000) as moving:
                moving.run()
        assert_same(weights(b), expected)
        assert_same(weights(a), expected)


def fits(layout):
    return layout.pp * (layout.vpp or 1) <= 4 and (layout.dp < 4 or layout.ep > 1)


@st.composite
def placed(draw, experts):
    vary = ["tp", "pp", "cp", "vpp", "order", *(["ep", "expt_tp"] if experts else [])]
    size = draw(st.sampled_from([4, 2]))
    layout = draw(layouts(world_size=size, vary=vary).filter(fits))
    ranks = draw(st.permutations(range(4)))[:size]
    return Layout.from_dict(layout.to_dict() | {"ranks": ranks})


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
@settings(max_examples=4, phases=[Phase.generate])  # shrinking would start ranks for minutes
@given(data=st.data())
def test_drawn_layouts(kind, data):
    drawn = placed("num_moe_experts" in KINDS[kind])
    run_ranks(check_move, 4, data.draw(drawn), data.draw(drawn), KINDS[kind])


@pytest.mark.newest
@pytest.mark.parametrize(
    ("source", "target", "kind"),
    [
        (Layout(4, tp=4, ep=4, expt_tp=1), Layout(4, pp=2, vpp=2, expt_tp=2), "moe"),
        (Layout(pp=4), Layout(tp=2, ranks=[3, 1]), "tied"),
        (Layout(ranks=[1]), Layout(pp=2, vpp=2, ranks=[2, 3]), "tied"),
    ],
    ids=["same ranks", "overlapping", "separate, with rank 0 a bystander"],
)
def test_placements(source, target, kind):
    run_ranks(check_move, 4, source, target, KINDS[kind])


@pytest.mark.ranks(2)
def test_a_cast_sends_the_narrower_dtype():
    sent = []
    for held, wanted in (({}, {}), ({}, models.BF16), (models.BF16, {})):
        with side(Layout(tp=2), seed=1, **held) as a, side(Layout(pp=2), seed=2, **wanted) as b:
            with resharder(a, b, bucket_bytes=9000) as moving:
                moving.run()
            dtype = wanted.get("params_dtype", torch.float32)
            assert_same(weights(b), {key: w.to(dtype) for key, w in weights(a).items()})
            sent.append(moving.sent_bytes)
    assert sent[0] == 2 * sent[1] == 2 * sent[2] > 0


@pytest.mark.ranks(2)
def test_padding_is_trimmed_or_zeroed():
    for held, wanted in ((68, 61), (62, 1001)):
        with (
            side(Layout(tp=2), seed=1, vocab=held) as a,
            side(Layout(pp=2), seed=2, vocab=wanted) as b,
        ):
            with resharder(a, b, vocab_size=61) as moving:
                moving.run()
            expected = weights(a)
            for key in ("embedding.word_embeddings.weight", "output_layer.weight"):
                expected[key] = torch.nn.functional.pad(expected[key], (0, 0, 0, wanted - held))
            assert_same(weights(b), expected)


@pytest.mark.newest
@pytest.mark.ranks(2)
def test_the_latest_step_is_sent_and_training_is_undisturbed():
    """With overlap_param_gather, and an expert bias that is fp32 in a bf16 model."""
    options = models.MOE | EXPERT_BIAS | models.BF16
    with (
        side(Layout(2), seed=1, trainable=True, ddp=models.OVERLAP, **options) as a,
        side(Layout(2), seed=1, trainable=True, ddp=models.OVERLAP, **options) as twin,
        side(Layout(ep=2), seed=2, **options) as b,
        resharder(a, b) as moving,
    ):
        for step in range(2):
            ours, alone = (models.train(x.model, x.optimizer, x.groups, [step]) for x in (a, twin))
            assert ours == alone
            moving.run()
            sync_params(twin.model)
            found = weights(b)
            assert_same(found, weights(twin))
        bias = found["decoder.layers.mlp.router.expert_bias"]
        assert bias.dtype == torch.float32
        assert bias.any()


@pytest.mark.newest
@pytest.mark.ranks(2)
@pytest.mark.parametrize("ddp", [models.OVERLAP, {"use_distributed_optimizer": False}], ids=str)
def test_the_targets_next_step_starts_from_the_new_weights(ddp):
    def trainable(seed):
        return side(Layout(2), seed=seed, trainable=True, ddp=ddp, **models.BF16)

    with side(Layout(tp=2), seed=1, **models.BF16) as a, trainable(2) as b, trainable(1) as twin:
        if ddp is models.OVERLAP:
            b.model[0].start_param_sync()  # a gather of the old weights is on its way
        with resharder(a, b) as moving:
            moving.run()
        for built in (b, twin):
            models.train(built.model, built.optimizer, built.groups, [0])
            sync_params(built.model)
        assert_same(weights(b), weights(twin))


@pytest.mark.ranks(2)
def test_either_side_may_be_offloaded_at_any_time():
    def offload(built):
        offload_megatron_param_and_grad(built.model, offload_grad=True)

    def load(built):
        load_megatron_param_and_grad(built.model, built.groups.device, load_grad=True)

    with (
        side(Layout(2), seed=1, trainable=True, ddp=models.OVERLAP) as a,
        side(Layout(tp=2), seed=2) as bare_target,
        side(Layout(pp=2), seed=2, trainable=True) as ddp_target,
    ):
        for b in (bare_target, ddp_target):
            offload(b)
            with resharder(a, b) as moving:
                load(b)
                for step, away in enumerate(([], [a], [a, b])):
                    models.train(a.model, a.optimizer, a.groups, [step], few_batches)
                    for built in away:
                        offload(built)
                    moving.run()
                    for built in away:
                        load(built)
                    assert_same(weights(b), weights(a))


def few_batches(step):
    return models.global_batch(step, ((1, 8),) * 2)


@pytest.mark.ranks(2)
def test_what_the_target_lacks_is_not_sent():
    with side(Layout(tp=2), seed=1) as plain, side(Layout(pp=2), seed=2) as b:
        a = Built(plain.groups, bare(plain.groups, seed=1))
        a.model[0].value_head = torch.nn.Linear(32, 1)
        with resharder(plain, b) as without, resharder(a, b) as moving:
            moving.run()
        assert moving.sent_bytes == without.sent_bytes
        assert_same(weights(b), weights(plain))


@pytest.mark.ranks(2)
def test_extra_memory_is_two_buckets_even_for_a_tensor_far_larger():
    large = {"hidden_size": 256, "ffn_hidden_size": 2048, "num_layers": 2}
    bucket = 2**19
    with (
        side(Layout(tp=2), seed=1, **large) as a,
        side(Layout(pp=2), seed=2, **large) as b,
        resharder(a, b, bucket_bytes=bucket) as moving,
    ):
        assert moving.received_bytes > 6 * bucket
        assert 0 < peak_bytes(moving.run) <= 2 * bucket
        assert_same(weights(b), weights(a))


@pytest.mark.ranks(2)
def test_a_source_on_megatrons_global_groups():
    parallel_state.initialize_model_parallel(tensor_model_parallel_size=2)
    groups = ProcessGroupCollection.from_mpu()
    a = Built(groups, bare(groups, seed=1))
    with side(Layout(pp=2), seed=2) as b, Resharder(a.model[0], b.model) as moving:
        moving.run()
        assert_same(weights(b), weights(a))


def check_on_gpus():
    torch.cuda.set_device(dist.get_rank() % torch.cuda.device_count())
    size = dist.get_world_size()
    with side(Layout(tp=size), seed=1) as a, side(Layout(pp=size), seed=2, **models.BF16) as b:
        expected = {key: weight.bfloat16() for key, weight in weights(a).items()}
        for backend in ("nccl", "gloo"):
            for parameter in b.model[0].parameters():
                parameter.data.zero_()
            with resharder(a, b, bucket_bytes=20_000, backend=backend) as moving:
                moving.run()
            assert_same(weights(b), expected)
            offload_megatron_param_and_grad(a.model)


@pytest.mark.cuda
def test_on_gpus():
    run_ranks(check_on_gpus, 2, backend="nccl")
