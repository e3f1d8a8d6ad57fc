"""Each of the step's options equals transformers with plain autograd, under any layout."""

import functools
import tempfile
from pathlib import Path
from unittest import mock

import pytest
import torch
from hypothesis import Phase, assume, given, settings
from hypothesis import strategies as st

from pgkit import Layout, ProcessGroupCollection, training
from pgkit.hf import from_pretrained, iter_weights
from pgkit.testing import layouts, run_ranks
from pgkit.training import scores as scores_module
from tests.hf import tiny
from tests.models import own_share

SGD = {"optimizer": "sgd", "lr": 0.2, "momentum": 0.0, "weight_decay": 0.0, "clip_grad": 0.0}
RECOMPUTE = {
    "recompute_granularity": "full",
    "recompute_method": "uniform",
    "recompute_num_layers": 1,
}
MOE_LAYERS, TOP_K, EXPERTS, TEMPERATURE = 3, 3, 8, 0.7
# Each microbatch's shape, and its sequences as (row, start, stop).
SEQUENCES = [
    ((2, 8), [(0, 0, 8), (1, 0, 8)]),
    ((2, 7), [(0, 2, 7), (1, 0, 3)]),
    ((1, 16), [(0, 0, 3), (0, 3, 10), (0, 10, 16)]),
    ((3, 5), [(0, 0, 5), (1, 0, 5), (2, 0, 5)]),
]


def microbatches():
    draw = {"generator": torch.Generator().manual_seed(0)}
    batch = [
        {key: torch.randint(tiny.VOCAB, shape, **draw) for key in ("input_ids", "labels")}
        | {"advantages": torch.randn(shape, **draw)}
        | {"routed_experts": torch.rand(*shape, MOE_LAYERS, EXPERTS, **draw).argsort()[..., :TOP_K]}
        for shape, _ in SEQUENCES
    ]
    batch[0]["labels"][0, :3] = -100
    batch[0]["routed_experts"][1, 4:, 1] = -1
    batch[1]["attention_mask"] = torch.tensor([[0, 0, 1, 1, 1, 1, 1], [1, 1, 1, 0, 0, 0, 0]])
    batch[1]["temperature"] = torch.tensor([1.3, 0.5])
    batch[2]["cu_seqlens"] = torch.tensor([0, 3, 10, 16])
    batch[3]["loss_mask"] = torch.tensor([[1, 0, 0.5, 1, 2], [0, 0, 0, 0, 0], [0, 1, 1, 1, 1]])
    del batch[3]["routed_experts"]
    return batch


def policy_loss(values, microbatch):
    losses = -values.log_probs * microbatch["advantages"] - 0.3 * values.entropy
    return losses / 4, {"entropy": values.entropy, "rows": len(losses)}


def on_a_rank(layout, source, reduction, recompute, ddp):
    scores_module._CPU_TILE = (5, 16)  # several in each direction, and uneven
    with ProcessGroupCollection.create(layout, timeout=60) as groups:
        model = from_pretrained(
            source,
            groups=groups,
            ddp_config={"use_distributed_optimizer": False} | (ddp or {}),  # it needs Adam
            progress=False,
            megatron_config=RECOMPUTE if recompute else None,
        )
        optimizer, batch = training.get_optimizer(model, SGD), microbatches()
        options = {"temperature": TEMPERATURE, "entropy": True}
        routing = bool(model[0].config.num_moe_experts)
        values = training.compute_log_probs(model, batch, routing=routing, **options)
        options |= {"loss_fn": policy_loss, "reduction": reduction}
        calls = [
            training.forward_backward(model, optimizer, own_share(part, groups), **options)
            for part in (batch, batch[1:3])
        ]
        update = training.optimizer_step(model, optimizer)
        calls = [{"loss": call.loss, "tokens": call.tokens} | call.metrics for call in calls]
        return values, calls, update.grad_norm, dict(iter_weights(model))


def scored(reference, microbatch, place):
    """One sequence, alone: its log-probabilities, entropies, weights, advantages and routes."""
    row, where = place[0], (place[0], slice(*place[1:]))
    forced, taken, topk = microbatch.get("routed_experts"), [], torch.topk

    def route(scores, k, dim):
        experts = topk(scores, k, dim).indices
        if forced is not None:
            wanted = forced[where][:, len(taken)]
            experts = experts.where(wanted < 0, wanted)
        taken.append(experts)
        return scores.gather(dim, experts), experts

    with mock.patch("torch.topk", route):
        logits = reference(microbatch["input_ids"][where][None]).logits[0]
    heat = microbatch["temperature"][row] if "temperature" in microbatch else TEMPERATURE
    policy, labels = (
        torch.distributions.Categorical(logits=logits / heat),
        microbatch["labels"][where],
    )
    has_label = labels >= 0
    weights = has_label * (microbatch["loss_mask"][where] if "loss_mask" in microbatch else 1.0)
    return {
        "log_probs": policy.log_prob(labels * has_label) * has_label,
        "entropy": policy.entropy() * has_label,
        "weights": weights,
        "advantages": microbatch["advantages"][where],
        "routed_experts": torch.stack(taken, dim=1) if taken else None,
    }


def call_of(sequences, rows, reduction):
    counted = [s for s in sequences if s["weights"].any()]
    totals = torch.stack(
        [
            ((-s["log_probs"] * s["advantages"] - 0.3 * s["entropy"]) / 4 * s["weights"]).sum()
            for s in counted
        ]
    )
    tokens = torch.stack([s["weights"].sum() for s in counted])
    loss = {
        "token_mean": totals.sum() / tokens.sum(),
        "sequence_mean": (totals / tokens).mean(),
        "sum": totals.sum(),
    }[reduction]
    loss.backward(retain_graph=True)
    entropy = sum((s["entropy"] * s["weights"]).sum() for s in counted) / tokens.sum()
    figures = {"loss": loss, "tokens": tokens.sum(), "entropy": entropy}
    return {name: value.item() for name, value in figures.items()} | {"rows": rows}


@functools.cache
def source_of(family):
    folder = tempfile.TemporaryDirectory()
    tiny.reference(family, attention_dropout=0.0).save_pretrained(folder.name)
    return folder


def assert_equal_to_transformers(family, layout, reduction, recompute=False, ddp=None):
    source = Path(source_of(family).name)
    ranks = run_ranks(on_a_rank, layout.world_size, layout, source, reduction, recompute, ddp)
    reference = tiny.reference(family, attention_dropout=0.0)
    expected = [
        [scored(reference, microbatch, place) for place in places]
        for microbatch, (_, places) in zip(microbatches(), SEQUENCES, strict=True)
    ]
    calls = [
        call_of([s for each in expected for s in each], 2.0, reduction),
        call_of([s for each in expected[1:3] for s in each], 1.5, reduction),
    ]
    norm = torch.nn.utils.get_total_norm([p.grad for p in reference.parameters()]).item()
    before = {name: value.clone() for name, value in reference.state_dict().items()}
    torch.optim.SGD(reference.parameters(), lr=SGD["lr"]).step()
    reference.save_pretrained(trained := tempfile.mkdtemp(dir=source))
    assert not before["model.norm.weight"].allclose(reference.model.norm.weight, atol=1e-4)
    for values, found, grad_norm, weights in ranks:
        for own, sequences, (shape, places) in zip(values, expected, SEQUENCES, strict=True):
            for name, blank in (("log_probs", 0.0), ("entropy", 0.0), ("routed_experts", -1)):
                if sequences[0][name] is None:
                    assert getattr(own, name) is None
                    continue
                whole = torch.full((*shape, *sequences[0][name].shape[1:]), blank)
                for (row, start, stop), sequence in zip(places, sequences, strict=True):
                    whole[row, start:stop] = sequence[name].detach()
                torch.testing.assert_close(getattr(own, name), whole, atol=1e-5, rtol=1e-5)
        torch.testing.assert_close((found, grad_norm), (calls, norm), atol=1e-6, rtol=1e-5)
        torch.testing.assert_close(weights, tiny.stored(Path(trained)), atol=1e-5, rtol=1e-5)


@pytest.mark.slow
@pytest.mark.newest
@pytest.mark.parametrize(
    "case",
    [
        ("qwen3", Layout(4, tp=2), "sequence_mean", False, {"overlap_grad_reduce": True}),
        ("qwen3_moe", Layout(tp=2, pp=2, vpp=2, ep=2, expt_tp=1), "token_mean", True),
        ("qwen3_moe", Layout(cp=2), "sum", True),
    ],
    ids=str,
)
def test_chosen_layouts(case):
    assert_equal_to_transformers(*case)


@pytest.mark.slow
@settings(max_examples=5, phases=[Phase.generate])
@given(
    st.sampled_from(["qwen3_moe", "qwen3"]),
    layouts(world_size=4, sizes=(2, 4)),
    st.sampled_from(["sequence_mean", "token_mean", "sum"]),
    st.booleans(),
)
def test_drawn_layouts(family, layout, reduction, recompute):
    assume(layout.pp * (layout.vpp or 1) <= 4)
    assume(family == "qwen3_moe" or (layout.ep, layout.expt_tp) == (1, layout.tp))
    assert_equal_to_transformers(family, layout, reduction, recompute)
