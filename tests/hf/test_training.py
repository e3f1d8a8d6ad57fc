"""A loaded model trains as it does in transformers, and exports what it has learnt."""

import pytest
import torch

from pgkit import Layout, ProcessGroupCollection
from pgkit.hf import from_pretrained, iter_weights, save_pretrained
from pgkit.testing import run_ranks
from pgkit.training import compute_log_probs, get_optimizer, train_step, wrap_model
from tests.hf import tiny
from tests.models import OVERLAP

SGD = {"optimizer": "sgd", "lr": 0.5, "momentum": 0.0, "weight_decay": 0.0, "clip_grad": 0.0}
NO_DROPOUT = {"attention_dropout": 0.0}
ONE_ROUTER = {"mlp_only_layers": [0, 1, 3, 4], "router_aux_loss_coef": 0.5}


def step_and_export(layout, source, target):
    with ProcessGroupCollection.create(layout) as groups:
        ddp = {"use_distributed_optimizer": False}
        model = from_pretrained(source, groups=groups, ddp_config=ddp, progress=False)
        result = train_step(model, get_optimizer(model, SGD), [tiny.BATCH] * 2)
        save_pretrained(model, target, progress=False)
        return result.loss


@pytest.mark.parametrize(
    ("family", "overrides", "layout"),
    [
        pytest.param("qwen3", {}, Layout(tp=2, pp=2, vpp=2), marks=pytest.mark.newest),
        ("qwen2", {}, Layout(tp=4)),
        ("mixtral", {"router_aux_loss_coef": 0.5}, Layout(tp=4, ep=2, expt_tp=2)),
        (
            "qwen3_moe",
            ONE_ROUTER | {"output_router_logits": True},
            Layout(tp=2, pp=2, ep=2, expt_tp=1),
        ),
    ],
    ids=["tied, padded, absent biases", "more ranks than kv heads", "no aux loss", "aux loss"],
)
def test_a_step_equals_that_of_transformers(family, overrides, layout, tmp_path):
    reference = tiny.reference(family, **NO_DROPOUT, **overrides)
    reference.save_pretrained(tmp_path / "source")
    losses = run_ranks(step_and_export, 4, layout, tmp_path / "source", tmp_path / "target")

    output = reference(tiny.BATCH["input_ids"])
    loss = torch.nn.functional.cross_entropy(output.logits.mT, tiny.BATCH["labels"])
    aux_loss = output.aux_loss * 0.5 if "aux_loss" in output else 0
    (loss + aux_loss).backward()
    torch.optim.SGD(reference.parameters(), lr=SGD["lr"]).step()
    assert losses == pytest.approx([loss.item()] * 4, abs=1e-5)
    trained = tiny.reload(tmp_path / "target").state_dict()
    torch.testing.assert_close(trained, reference.state_dict(), atol=1e-5, rtol=0)


ADAMW = {"lr": 1e-2, "betas": (0.8, 0.95), "eps": 1e-4, "weight_decay": 0.3}
MAX_NORM = 0.1


def batch_of(step):
    tokens = torch.randint(tiny.VOCAB, (2, 25), generator=torch.Generator().manual_seed(step))
    return {"input_ids": tokens[:, :-1], "labels": tokens[:, 1:]}


def three_adamw_steps(layout, source, target):
    with ProcessGroupCollection.create(layout) as groups:
        model = from_pretrained(source, groups=groups, progress=False)
        optimizer = get_optimizer(model, ADAMW | {"max_grad_norm": MAX_NORM})
        results = [train_step(model, optimizer, [batch_of(step)]) for step in range(3)]
        save_pretrained(model, target, progress=False)
        return [(result.loss, result.grad_norm) for result in results]


@pytest.mark.newest
@pytest.mark.parametrize(
    ("family", "layout"), [("qwen3", Layout(4, tp=2)), ("qwen3_moe", Layout(4, pp=2, ep=2))]
)
def test_three_clipped_adamw_steps_equal_those_of_transformers(family, layout, tmp_path):
    reference = tiny.reference(family, **NO_DROPOUT)
    reference.save_pretrained(tmp_path / "source")
    ranks = run_ranks(three_adamw_steps, 4, layout, tmp_path / "source", tmp_path / "target")

    # As transformers' Trainer does, leave norms and biases out of the decay.
    matrices = [p for p in reference.parameters() if p.dim() > 1]
    vectors = [p for p in reference.parameters() if p.dim() == 1]
    groups = [{"params": matrices}, {"params": vectors, "weight_decay": 0.0}]
    optimizer, expected = torch.optim.AdamW(groups, **ADAMW), []
    for batch in map(batch_of, range(3)):
        for parameter in reference.parameters():
            parameter.grad = torch.zeros_like(parameter)  # an expert with no token still decays
        logits = reference(batch["input_ids"]).logits
        loss = torch.nn.functional.cross_entropy(logits.mT, batch["labels"])
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(reference.parameters(), MAX_NORM)
        assert norm > 2 * MAX_NORM
        optimizer.step()
        expected.append((loss.item(), norm.item()))
    torch.testing.assert_close(ranks, [expected] * 4, rtol=1e-5, atol=0)
    trained = tiny.reload(tmp_path / "target").state_dict()
    torch.testing.assert_close(trained, reference.state_dict(), atol=1e-5, rtol=0)


def weights_after_two_steps(source, ddp):
    with ProcessGroupCollection.create(Layout(4, pp=2, vpp=2)) as groups:
        model = from_pretrained(source, groups=groups, ddp_config=ddp, dtype="bf16", progress=False)
        # Clipping would sum the norm in an order that depends on the buckets.
        optimizer = get_optimizer(model, {"lr": 1e-2, "clip_grad": 0.0})
        for _ in range(2):
            train_step(model, optimizer, [tiny.BATCH] * 2)
            weights = dict(iter_weights(model))
        return weights


def test_export_is_of_the_latest_step_under_overlap_param_gather(tmp_path):
    tiny.reference("mixtral", tie_word_embeddings=True, **NO_DROPOUT).save_pretrained(tmp_path)
    expected = run_ranks(weights_after_two_steps, 4, tmp_path, None)[0]
    assert not expected["model.norm.weight"].equal(
        tiny.stored(tmp_path)["model.norm.weight"].bfloat16()
    )
    for weights in run_ranks(weights_after_two_steps, 4, tmp_path, OVERLAP):
        tiny.assert_same_bits(weights, expected)


def packed_log_probs(source):
    packed = {key: value.reshape(1, -1) for key, value in tiny.BATCH.items()}
    with ProcessGroupCollection.create(Layout(cp=2)) as groups:
        model = from_pretrained(source, groups=groups, wrap_with_ddp=False, progress=False)
        return compute_log_probs(model, [packed | {"cu_seqlens": torch.tensor([0, 24, 48])}])[0]


def test_yarn_and_windows_hold_for_packed_sequences(tmp_path):
    reference = tiny.reference("qwen2")
    reference.save_pretrained(tmp_path)
    logits = tiny.expected_logits(reference)
    expected = logits.log_softmax(-1).gather(-1, tiny.BATCH["labels"][..., None]).view(1, -1)
    torch.testing.assert_close(
        run_ranks(packed_log_probs, 2, tmp_path)[0], expected, atol=1e-4, rtol=0
    )


def export_with_a_witness(source):
    from pgkit.witness import install_witness

    with ProcessGroupCollection.create(Layout(pp=2)) as groups:
        model = from_pretrained(source, groups=groups, wrap_with_ddp=False, progress=False)
        install_witness(model, 8)
        tiny.assert_same_bits(dict(iter_weights(wrap_model(model))), tiny.stored(source))


def test_a_witness_is_not_exported(tmp_path):
    tiny.reference("mistral").save_pretrained(tmp_path)
    run_ranks(export_with_a_witness, 2, tmp_path)
