"""The families beyond Llama's and Qwen's shape: run, trained, saved, moved and exported."""

import functools
import tempfile
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from pgkit import Layout, ProcessGroupCollection, checkpoint, hf, training
from pgkit.reshard import Resharder, plan_reshard
from pgkit.testing import run_ranks
from tests.hf import oracle, tiny
from tests.models import own_share

newest = functools.partial(pytest.param, marks=pytest.mark.newest)
load = functools.partial(hf.from_pretrained, progress=False)
OTHER = Layout(pp=2)


def resume_and_move(model, folder):
    """Take the trained model to OTHER in two ways. Returns the bytes that this rank received."""
    if dist.get_rank() not in OTHER.ranks:
        with Resharder(model, None, target=OTHER) as resharder:
            resharder.run()
        return resharder.received_bytes
    with ProcessGroupCollection.create(OTHER, timeout=60) as others:
        resumed, moved = (load(folder / "source", groups=others) for _ in range(2))
        with Resharder(model, moved) as resharder:
            resharder.run()
        state = training.get_optimizer(resumed, oracle.ADAMW)
        assert checkpoint.load_checkpoint(folder / "saves", resumed, state).optimizer_restored
        for copy in (resumed, moved):
            tiny.assert_same_bits(dict(hf.iter_weights(copy)), tiny.stored(folder / "target"))
    return resharder.received_bytes


def train_and_export(layout, folder, megatron_config, move):
    with ProcessGroupCollection.create(layout, timeout=60) as groups:
        model = load(folder / "source", groups=groups, megatron_config=megatron_config)
        tiny.assert_same_bits(dict(hf.iter_weights(model)), tiny.stored(folder / "source"))
        log_probs = training.compute_log_probs(model, oracle.batch(0))
        optimizer = training.get_optimizer(model, oracle.ADAMW | {"max_grad_norm": oracle.MAX_NORM})
        steps = [
            training.train_step(model, optimizer, own_share(oracle.batch(n), groups))
            for n in range(3)
        ]
        hf.save_pretrained(model, folder / "target", progress=False)
        received = None
        if move:
            checkpoint.save_checkpoint(folder / "saves", 3, model, optimizer)
            received = resume_and_move(model, folder)
    return log_probs, [(step.loss, step.grad_norm) for step in steps], received


def check(family, layout, megatron_config=None, move=False, **overrides):
    reference = tiny.reference(family, attention_dropout=0.0, **overrides)
    with tempfile.TemporaryDirectory() as name:
        reference.save_pretrained((folder := Path(name)) / "source")
        arguments = (layout, folder, megatron_config, move)
        ranks = run_ranks(train_and_export, layout.world_size, *arguments, timeout=300)
        expected = oracle.log_probs(reference, 0), oracle.three_steps(reference)
        for log_probs, steps, _ in ranks:
            torch.testing.assert_close((log_probs, steps), expected, atol=1e-4, rtol=1e-5)
        if move:
            plan = plan_reshard(folder / "source", layout, OTHER, dtype="fp32")
            for rank, (*_, received) in enumerate(ranks):
                assert received == plan.ranks[rank].received_bytes
        trained = tiny.reload(folder / "target")
        torch.testing.assert_close(trained.state_dict(), reference.state_dict(), atol=1e-4, rtol=0)
        found = oracle.log_probs(trained, 0)  # with the config as it was written
        torch.testing.assert_close(found, oracle.log_probs(reference, 0), atol=1e-3, rtol=0)


# These have the layers of qwen3_next and deepseek_v3, so test_hard_layouts gives them fewer ranks.
RELATIVES = ("qwen3_5_moe_text", "glm4_moe_lite")
DISTINCT = [each for each in tiny.NEWER if each not in RELATIVES]


@pytest.mark.slow
@pytest.mark.parametrize(
    "family", [newest(each) if each in ("gpt_oss", "qwen3_next") else each for each in DISTINCT]
)
def test_it_trains_resumes_moves_and_exports_on_every_axis(family):
    check(family, tiny.every_axis(family), move=True)


RECOMPUTE = {"recompute_granularity": "full", "recompute_method": "uniform"}
RECOMPUTE |= {"recompute_num_layers": 1}
UNNORMALISED = {"norm_topk_prob": False, "q_lora_rank": None, "rope_scaling": None}
DENSE_INSIDE = {"num_hidden_layers": 3, "mlp_layer_types": ["sparse", "dense", "sparse"]}
ODD_HEADS = {"linear_num_key_heads": 3, "linear_num_value_heads": 9}  # CP 2 divides neither


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "layout", "options", "overrides"),
    [
        newest("olmoe", Layout(tp=4, ep=2, expt_tp=2), None, {}),
        newest("deepseek_v3", Layout(tp=2, cp=2, ep=4, expt_tp=1), None, {}),
        newest("deepseek_v3", Layout(tp=2, pp=2, vpp=2), RECOMPUTE, UNNORMALISED),
        ("glm4_moe", Layout(tp=4, ep=2, expt_tp=2), None, {"num_experts_per_tok": 1}),
        newest(
            "gemma3_text", Layout(tp=2, cp=2), {"sequence_parallel": True}, {"attention_bias": True}
        ),
        ("phi3", Layout(tp=2, cp=2), {"sequence_parallel": True}, {}),
        ("qwen3_5_text", Layout(tp=4), RECOMPUTE, {}),
        ("glm4_moe_lite", Layout(tp=2, pp=2), None, DENSE_INSIDE),
        ("qwen3_5_moe_text", Layout(tp=2, pp=2), None, {"num_hidden_layers": 2}),
        ("glm4_moe_lite", Layout(cp=2, ep=2), None, {"num_hidden_layers": 2}),
        ("qwen3_5_moe_text", Layout(cp=2, ep=2), None, {"num_hidden_layers": 2} | ODD_HEADS),
    ],
    ids=lambda value: str(value) if isinstance(value, str | Layout) else "",
)
def test_hard_layouts(family, layout, options, overrides):
    # Other settings give other tensors, and these must move too.
    move = bool(overrides)
    if layout.pp == 1:  # two layers have each kind, and a move needs three to be uneven
        overrides = {"num_hidden_layers": 2 + move} | overrides
    check(family, layout, options, move=move, **overrides)


def kept_by_a_delta_net(layout):
    """The bytes of the activations that its forward pass keeps for backward."""
    kept = {}

    def note(tensor):
        kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with ProcessGroupCollection.create(layout) as groups, groups.activate():
        (chunk,) = training.unwrap_model(tiny.built("qwen3_5_text", groups))
        hidden = torch.randn(2048 // layout.cp, 1, 32, device=groups.device, requires_grad=True)
        with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
            output = chunk.decoder.layers[0].self_attention(hidden)
    del output  # only now, so that no two of the tensors had one address
    return sum(kept.values())


@pytest.mark.ranks(2)
def test_a_delta_net_keeps_only_its_share_under_cp():
    assert kept_by_a_delta_net(Layout(cp=2)) < 0.55 * kept_by_a_delta_net(Layout(2))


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
