"""Each test shows that stock Megatron still needs a fix. When one fails, drop that fix."""

import contextlib
import copy
import gc
import weakref

import pytest
import torch
import torch.distributed as dist
from megatron.core.pipeline_parallel.p2p_communication import P2PCommunicator

from pgkit import ConfigError, Layout, ProcessGroupCollection
from pgkit.training import (
    building,
    compute_log_probs,
    get_model,
    get_optimizer,
    layer_spec,
    schedule,
)
from pgkit.upstream.megatron import fixes, stepping
from pgkit.upstream.megatron.versions import MEGATRON
from pgkit.upstream.patches import turned_off
from tests.hf import tiny
from tests.models import MOE, build, full_weights, global_batch, provider, tiny_config, train
from tests.training import test_prediction
from tests.training.test_parity import AUX, MODELS, ragged

pytestmark = [pytest.mark.newest, pytest.mark.patches]
create = ProcessGroupCollection.create


def before(minor):
    return pytest.mark.skipif((0, minor) <= MEGATRON, reason=f"Megatron 0.{minor} has fixed it")


def leave_out(name):
    """Only this rank's process is affected."""
    turned_off(name).__enter__()


def step(layout, batches=ragged, **options):
    with create(layout, timeout=20) as groups:
        return train(*build(groups, **options), groups, [0], batches)[0]


def alone():
    return Layout(ranks=[dist.get_rank()])


@pytest.mark.ranks(2)
@pytest.mark.parametrize(
    ("fix", "layout", "options", "error", "message"),
    [
        pytest.param(
            "router_without_transformer_engine",
            Layout(2),
            MOE,
            NameError,
            "te_general_gemm",
            marks=before(17),
        ),
        ("sequence_parallel_norm", Layout(tp=2), {}, ConfigError, "sequence parallel"),
        # grouped_mm refuses this width, so the experts run one by one.
        (
            "lone_expert_bias",
            Layout(2),
            MODELS["moe with biases"] | {"moe_ffn_hidden_size": 6},
            RuntimeError,
            "inplace",
        ),
        pytest.param(
            "expert_bias_with_padding",
            Layout(tp=2),
            MODELS["moe with expert bias"],
            RuntimeError,
            "must match the size",
            marks=before(20),
        ),
    ],
)
def test_a_step_fails_without(fix, layout, options, error, message):
    leave_out(fix)
    with pytest.raises(error, match=message):
        step(layout, **options)


@pytest.mark.skipif(MEGATRON < (0, 20), reason="the fault came with Megatron 0.20")
@pytest.mark.ranks(1)
def test_latent_attention_fails_without_its_fix():
    leave_out("latent_attention_without_transformer_engine")
    with create(Layout()) as groups, pytest.raises(TypeError, match="isinstance"):
        compute_log_probs(tiny.built("deepseek_v3", groups), [tiny.BATCH])


@pytest.mark.skipif(MEGATRON < (0, 21), reason="the fault came with Megatron 0.21")
@pytest.mark.ranks(2)
def test_prediction_layers_fail_without_their_fix_and_every_stage_hears():
    leave_out("prediction_without_transformer_engine")
    refusal = pytest.raises(ConfigError, match="mtp_num_layers=2: isinstance")
    with create(Layout(pp=2), timeout=60) as groups, refusal:
        test_prediction.built(groups)()


@pytest.mark.ranks(2)
def test_expert_biases_get_other_experts_gradients_without_expert_gradient_groups():
    options = MODELS["moe with biases"]
    _, expected = step(alone(), **options)
    fixes.mark_experts = lambda chunk: None
    assert step(Layout(tp=2, ep=2, expt_tp=1), **options)[1] > expected * 1.01


@before(19)
@pytest.mark.ranks(2)
def test_expert_replicas_drift_apart_without_expert_gradient_groups():
    fixes.mark_experts = lambda chunk: None
    with create(Layout(tp=2, expt_tp=1)) as groups:
        model, optimizer = build(groups, **MOE)
        train(model, optimizer, groups, [0], ragged)
        with pytest.raises(AssertionError, match=r"replicas of .*experts"):
            full_weights(model, groups)


@before(19)
@pytest.mark.ranks(2)
def test_the_norm_misses_expert_biases_unless_it_counts_over_expert_tp():
    options = MODELS["moe with biases"]
    _, expected = step(alone(), **options)
    building.count_experts_over_expert_tp = lambda *args: None
    assert step(Layout(tp=2, ep=2, expt_tp=1), **options)[1] < expected * (1 - 1e-4)


@pytest.mark.ranks(2)
def test_two_stages_swap_activations_and_gradients_without_the_fix():
    def exchange(variable_seq_lengths):
        with create(Layout(pp=2, vpp=2)) as groups, groups.activate():
            config = tiny_config(groups.layout)
            config.variable_seq_lengths = variable_seq_lengths
            activation, gradient = torch.ones(1, 1, 1), -torch.ones(1 + variable_seq_lengths, 1, 1)
            link = P2PCommunicator(groups.pp, config)
            received = link.send_forward_backward_recv_forward_backward(
                activation, gradient, True, True, [1, 1, 1]
            )
            return [tensor.flatten().tolist() for tensor in received]

    assert exchange(True) == [[1], [-1, -1]]
    assert exchange(False) == [[1], [-1]]
    leave_out("two_stage_message_order")
    assert exchange(False) == ([[1], [-1]] if MEGATRON >= (0, 20) else [[-1], [1]])


@pytest.mark.ranks(2)
def test_megatrons_own_shape_exchange_deadlocks_on_two_interleaved_stages():
    schedule.communicator_for = lambda group, config, shapes: P2PCommunicator(group, config)
    with create(Layout(pp=2, vpp=2), timeout=3) as groups:
        built = build(groups)
        with pytest.raises(RuntimeError, match=r"(?i)timed out|timeout|closed|reset"):
            train(*built, groups, [0], lambda n: global_batch(n, ((1, 8), (1, 5))))


@pytest.mark.ranks(2)
def test_building_an_optimizer_gathers_over_the_world_without_the_fix():
    sizes, gather = [], dist.all_gather_object
    dist.all_gather_object = lambda out, *a, **kw: (sizes.append(len(out)), gather(out, *a, **kw))
    with create(alone()) as groups:
        model, _ = build(groups)
        assert set(sizes) == {1}
        leave_out("optimizer_on_part_of_the_world")
        get_optimizer(model, {"lr": 1})
        assert set(sizes) == {1, 2}


@pytest.mark.ranks(1)
def test_a_trained_moe_model_is_never_freed_without_the_fix():
    def survives():
        with create(Layout()) as groups:
            model, optimizer = build(groups, **AUX)
            train(model, optimizer, groups, [0], ragged)
        reference = weakref.ref(model[0])
        del model, optimizer
        gc.collect()
        return reference() is not None

    assert not survives()
    leave_out("collectable_ddp")
    assert survives() == (MEGATRON < (0, 21))


@pytest.mark.ranks(1)
def test_megatron_applies_nan_gradients_unless_told_to_skip_them():
    stepping.skipping_non_finite_steps = lambda *_: contextlib.nullcontext()
    with create(Layout()) as groups:
        model, optimizer = build(groups)
        train(model, optimizer, groups, [0], ragged, loss_fn=lambda values, _: values * torch.nan)
        assert next(model[0].parameters()).isnan().any()


@before(18)
@pytest.mark.ranks(1)
def test_megatron_leaves_uninitialised_weights_unmarked():
    with create(Layout()) as groups, groups.activate():
        config = tiny_config(Layout(), perform_initialization=False)
        gpt = provider(config)(True, True, pg_collection=groups)
        assert not hasattr(gpt.output_layer.weight, "tensor_model_parallel")


@before(21)
@pytest.mark.ranks(1)
def test_megatron_caches_rotary_embeddings():
    with create(Layout()) as groups, groups.activate():
        config = tiny_config(Layout(), perform_initialization=False)
        gpt = provider(config)(True, True, pg_collection=groups)
        gpt.rotary_pos_emb(4)
        rotary = weakref.ref(gpt.rotary_pos_emb)
        del gpt
        gc.collect()
        assert rotary() is not None
    assert rotary() is None


@pytest.mark.ranks(1)
def test_a_group_cannot_be_copied_outside_activate():
    with pytest.raises(TypeError, match="ProcessGroup"):
        copy.deepcopy(dist.group.WORLD)


@pytest.mark.ranks(2)
def test_stock_attention_refuses_context_parallelism():
    layer_spec.TorchAttention = layer_spec.TorchAttention.__base__
    with create(Layout(cp=2)) as groups, pytest.raises(ConfigError, match="Context parallelism"):
        get_model(provider(tiny_config(groups.layout)), groups=groups)
