"""Every family against transformers, and there and back."""

import functools
import random

import pytest
import torch

from pgkit import Layout, ProcessGroupCollection
from pgkit.hf import from_pretrained, iter_weights, save_pretrained
from pgkit.testing import run_ranks
from pgkit.training import compute_log_probs
from tests.hf import tiny

slow = functools.partial(pytest.param, marks=pytest.mark.slow)
newest = functools.partial(pytest.param, marks=pytest.mark.newest)


def load_run_and_export(layout, source, target):
    with ProcessGroupCollection.create(layout) as groups:
        model = from_pretrained(source, groups=groups, wrap_with_ddp=False, progress=False)
        tiny.assert_same_bits(dict(iter_weights(model, bucket_bytes=20_000)), tiny.stored(source))
        save_pretrained(model, target, max_file_bytes=60_000, progress=False)
        return tiny.logits_of(model, groups), compute_log_probs(model, [tiny.BATCH])[0].cpu()


def check(reference, layout, folder, backend="gloo", **save_options):
    source, target = folder / "source", folder / "target"
    reference.save_pretrained(source, **save_options)
    expected = tiny.expected_logits(reference)
    log_probs = expected.log_softmax(-1).gather(-1, tiny.BATCH["labels"][..., None])[..., 0]
    arguments = (layout, source, target)
    for logits, own in run_ranks(
        load_run_and_export, layout.world_size, *arguments, backend=backend
    ):
        torch.testing.assert_close(logits[..., : tiny.VOCAB], expected, atol=1e-4, rtol=0)
        torch.testing.assert_close(own, log_probs, atol=1e-4, rtol=0)
    tiny.assert_same_bits(tiny.stored(target), tiny.stored(source))
    assert tiny.expected_logits(tiny.reload(target)).equal(expected)


@pytest.mark.parametrize(
    "family", [each if each == "qwen3_moe" else slow(each) for each in tiny.FAMILIES]
)
def test_logits_and_round_trip_on_every_axis(family, tmp_path):
    ranks = random.Random(family).sample(range(8), 8)
    layout = tiny.every_axis(family, order="cp-tp-ep-dp-pp", ranks=ranks)
    check(tiny.reference(family), layout, tmp_path, max_shard_size="30KB")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "layout"),
    [
        ("llama", Layout(tp=2, pp=2, vpp=2)),
        newest("qwen2", Layout(tp=4)),  # more ranks than key-value heads
        ("qwen3", Layout(pp=3)),
        newest("mixtral", Layout(tp=4, ep=4, expt_tp=1)),
        newest("qwen3_moe", Layout(4, pp=2, vpp=2, expt_tp=2)),
        ("qwen3_moe", Layout(tp=4, ep=2, expt_tp=2)),
    ],
    ids=str,
)
def test_logits_and_round_trip_under_hard_layouts(family, layout, tmp_path):
    check(tiny.reference(family), layout, tmp_path)


@pytest.mark.parametrize(
    ("family", "overrides"),
    [
        ("llama", {"attention_bias": False, "hidden_act": "gelu_pytorch_tanh"}),
        ("llama", {"mlp_bias": False, "hidden_act": "relu", "num_key_value_heads": 8}),
        ("mistral", {"sliding_window": None, "hidden_act": "gelu_new"}),
        ("qwen2", {"use_sliding_window": False, "rope_scaling": tiny.YARN | {"beta_fast": 2.0}}),
        ("qwen2", {"rope_scaling": tiny.YARN | {"attention_factor": 0.8, "truncate": False}}),
        ("qwen2", {"rope_scaling": tiny.YARN | {"mscale": 2.0, "mscale_all_dim": 0.5}}),
        ("qwen3", tiny.WINDOW | {"layer_types": ["sliding_attention"] + ["full_attention"] * 4}),
        ("mixtral", {"num_experts_per_tok": 1, "tie_word_embeddings": True}),
        ("qwen3_moe", {"norm_topk_prob": True, "decoder_sparse_step": 2}),
        ("qwen3_moe", {"num_experts_per_tok": 1, "mlp_only_layers": []}),
        ("qwen3_moe", {"mlp_only_layers": [0, 1, 2, 3, 4]}),
    ],
    ids=str,
)
def test_each_setting_is_carried_over(family, overrides, tmp_path):
    check(tiny.reference(family, **overrides), Layout(), tmp_path)


@pytest.mark.cuda
@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_on_a_gpu(family, tmp_path):
    check(tiny.reference(family), Layout(tp=2), tmp_path, "nccl")
