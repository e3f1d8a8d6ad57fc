"""The families beyond Llama's and Qwen's shape: run, trained, saved, moved and exported."""

import functools
import tempfile
from pathlib import Path

import pytest
import torch
from hypothesis import Phase, given, seed, settings

from pgkit import Layout, LayoutError, ProcessGroupCollection, checkpoint, hf, training
from pgkit.families.architecture import check_layout
from pgkit.families.fields import read_architecture
from pgkit.reshard import Resharder, plan_reshard
from pgkit.testing import layouts, run_ranks
from tests.hf import oracle, tiny
from tests.models import own_share

newest = functools.partial(pytest.param, marks=pytest.mark.newest)
OTHER = Layout(4, pp=2)


def train_and_move(layout, folder, megatron_config):
    source, load = folder / "source", functools.partial(hf.from_pretrained, progress=False)
    with ProcessGroupCollection.create(layout, timeout=60) as groups:
        model = load(source, groups=groups, megatron_config=megatron_config)
        tiny.assert_same_bits(dict(hf.iter_weights(model)), tiny.stored(source))
        log_probs = training.compute_log_probs(model, oracle.batch(0))
        optimizer = training.get_optimizer(model, oracle.ADAMW | {"max_grad_norm": oracle.MAX_NORM})
        steps = [
            training.train_step(model, optimizer, own_share(oracle.batch(n), groups))
            for n in range(3)
        ]
        hf.save_pretrained(model, folder / "target", progress=False)
        checkpoint.save_checkpoint(folder / "saves", 3, model, optimizer)
        with ProcessGroupCollection.create(OTHER, timeout=60) as others:
            resumed, moved = (load(source, groups=others) for _ in range(2))
            state = training.get_optimizer(resumed, oracle.ADAMW)
            assert checkpoint.load_checkpoint(folder / "saves", resumed, state).optimizer_restored
            with Resharder(model, moved) as resharder:
                resharder.run()
            for copy in (resumed, moved):
                tiny.assert_same_bits(dict(hf.iter_weights(copy)), tiny.stored(folder / "target"))
    return log_probs, [(step.loss, step.grad_norm) for step in steps], resharder.received_bytes


def check(family, layout, megatron_config=None, **overrides):
    reference = tiny.reference(family, attention_dropout=0.0, **overrides)
    with tempfile.TemporaryDirectory() as name:
        reference.save_pretrained((folder := Path(name)) / "source")
        ranks = run_ranks(train_and_move, 4, layout, folder, megatron_config)
        plan = plan_reshard(folder / "source", layout, OTHER, dtype="fp32")
        expected = oracle.log_probs(reference, 0), oracle.three_steps(reference)
        for rank, (log_probs, steps, received) in enumerate(ranks):
            torch.testing.assert_close((log_probs, steps), expected, atol=1e-4, rtol=1e-5)
            assert received == plan.ranks[rank].received_bytes
        trained = tiny.reload(folder / "target")
        torch.testing.assert_close(trained.state_dict(), reference.state_dict(), atol=1e-4, rtol=0)
        found = oracle.log_probs(trained, 0)  # with the config as it was written
        torch.testing.assert_close(found, oracle.log_probs(reference, 0), atol=1e-3, rtol=0)


@pytest.mark.parametrize("family", tiny.NEWER)
def test_drawn_layouts(family):
    model = read_architecture(tiny.config_of(family))

    def fits(layout):
        try:
            return check_layout(model, layout) or layout.dp < 4
        except LayoutError:
            return False

    vary = ["tp", "pp", "cp", "vpp", *(["ep", "expt_tp"] if model.experts else [])]

    @seed(family)
    @settings(max_examples=1, phases=[Phase.generate])
    @given(layouts(world_size=4, vary=vary).filter(fits))
    def holds(layout):
        check(family, layout)

    holds()


RECOMPUTE = {"recompute_granularity": "full", "recompute_method": "uniform"}
RECOMPUTE |= {"recompute_num_layers": 1}
UNNORMALISED = {"norm_topk_prob": False, "q_lora_rank": None, "rope_scaling": None}


@pytest.mark.parametrize(
    ("family", "layout", "options", "overrides"),
    [
        ("qwen2_moe", Layout(tp=2, cp=2, ep=2), None, {}),
        newest("olmoe", Layout(tp=4, ep=2, expt_tp=2), None, {}),
        newest("deepseek_v3", Layout(tp=2, cp=2, ep=4, expt_tp=1), None, {}),
        newest("deepseek_v3", Layout(tp=2, pp=2, vpp=2), RECOMPUTE, UNNORMALISED),
        ("glm4_moe", Layout(tp=4, ep=2, expt_tp=2), None, {"num_experts_per_tok": 1}),
        newest("gpt_oss", Layout(tp=2, cp=2, ep=2, expt_tp=1), None, {}),
        newest(
            "gemma3_text", Layout(tp=2, cp=2), {"sequence_parallel": True}, {"attention_bias": True}
        ),
        newest("phi3", Layout(tp=2, cp=2), {"sequence_parallel": True}, {}),
        newest("qwen3_next", Layout(tp=2, cp=2, ep=2), None, {}),
        ("qwen3_5_text", Layout(tp=4), RECOMPUTE, {}),
    ],
    ids=lambda value: str(value) if isinstance(value, str | Layout) else "",
)
def test_hard_layouts(family, layout, options, overrides):
    check(family, layout, options, **overrides)


def log_probs_of(folder, batch=None, **options):
    with ProcessGroupCollection.create(Layout()) as groups:
        model = hf.from_pretrained(folder, groups=groups, progress=False)
        return training.compute_log_probs(model, batch or oracle.batch(0), **options)


def test_gpt_oss_clamps_its_activation(tmp_path):
    reference = tiny.reference("gpt_oss", swiglu_limit=0.5)
    reference.save_pretrained(tmp_path)
    for layer in reference.model.layers:
        layer.mlp.experts.limit = 0.5  # older transformers does not read the config's
    (found,) = run_ranks(log_probs_of, 1, tmp_path)
    torch.testing.assert_close(found, oracle.log_probs(reference, 0), atol=1e-4, rtol=0)


def replayed(folder):
    routed = zip(oracle.batch(0), log_probs_of(folder / "biased", routing=True), strict=True)
    batch = [each | {"routed_experts": values.routed_experts} for each, values in routed]
    return log_probs_of(folder / "source", batch), log_probs_of(folder / "source")


def test_replay_overrules_grouped_sigmoid_routing(tmp_path):
    """The bias only chooses experts, so another bias's routes give that model's outputs."""
    (reference := tiny.reference("deepseek_v3")).save_pretrained(tmp_path / "source")
    for name, tensor in reference.state_dict().items():
        if name.endswith("e_score_correction_bias"):
            tensor.copy_(tensor.flip(0))
    reference.save_pretrained(tmp_path / "biased")
    ((forced, free),) = run_ranks(replayed, 1, tmp_path)
    torch.testing.assert_close(forced, oracle.log_probs(reference, 0), atol=1e-4, rtol=0)
    assert (forced[0] - free[0]).abs().max() > 1e-2


def packed_log_probs(folder):
    with ProcessGroupCollection.create(Layout()) as groups:
        model = hf.from_pretrained(folder, groups=groups, progress=False)
        packed = {key: value.reshape(1, -1) for key, value in tiny.BATCH.items()}
        return training.compute_log_probs(model, [packed | {"cu_seqlens": [0, 24, 48]}])[0].cpu()


@pytest.mark.newest
def test_latent_values_that_are_wider_than_the_queries_can_be_packed(tmp_path):
    reference = tiny.reference("deepseek_v3", v_head_dim=12, num_hidden_layers=2)
    reference.save_pretrained(tmp_path)
    logits = tiny.expected_logits(reference)
    expected = torch.distributions.Categorical(logits=logits).log_prob(tiny.BATCH["labels"])
    (found,) = run_ranks(packed_log_probs, 1, tmp_path)
    torch.testing.assert_close(found.view_as(expected), expected, atol=1e-4, rtol=0)
