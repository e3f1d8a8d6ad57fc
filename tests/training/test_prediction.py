"""Multi-token prediction, against stock Megatron on each sequence alone."""

import functools

import pytest
import torch
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_mtp_block_spec
from megatron.core.transformer.multi_token_prediction import MTPLossAutoScaler

from pgkit import Layout, ProcessGroupCollection
from pgkit.testing import run_ranks
from pgkit.training import get_model, get_optimizer, gpt_layer_spec, train_step
from tests.models import MOE, VOCAB, global_batch, own_share, tiny_config

pytestmark = pytest.mark.newest
LENGTHS, DEPTH, FACTOR = (5, 12, 2, 7, 9), 2, 0.3
RECOMPUTE = {
    "recompute_granularity": "full",
    "recompute_method": "uniform",
    "recompute_num_layers": 1,
}


class OwnEnding(GPTModel):
    def compute_language_model_loss(self, labels, logits):
        return super().compute_language_model_loss(labels, logits)


def built(groups, kind=GPTModel, **fields):
    prediction = {"mtp_num_layers": DEPTH, "mtp_loss_scaling_factor": FACTOR}
    config = tiny_config(groups.layout, transformer_impl="local", **prediction | fields)

    def provide(vp_stage=None, **place):
        spec = gpt_layer_spec(config, vp_stage)
        mtp = get_gpt_mtp_block_spec(config, spec, False, vp_stage=vp_stage)
        options = {"position_embedding_type": "rope", "mtp_block_spec": mtp, "vp_stage": vp_stage}
        return kind(config, spec, VOCAB, 64, **options, **place)

    groups.rng.seed(1)
    return functools.partial(get_model, provide, groups=groups)


def sequences():
    each = global_batch(0, [(1, length) for length in LENGTHS])
    return [s | {"loss_mask": (s["labels"] % 4).clamp(max=2) / 2} for s in each]


def by_autograd(reduction, fields):
    """Megatron's own loss of each layer, which it hands to `MTPLossAutoScaler`."""
    with ProcessGroupCollection.create(Layout()) as groups, groups.activate():
        (model,) = built(groups, **fields)(wrap_with_ddp=False)
        seen, stock = [], model.compute_language_model_loss
        model.compute_language_model_loss = lambda *args: seen.append(stock(*args)) or seen[-1]
        MTPLossAutoScaler.apply = lambda hidden, loss: hidden
        terms = [[] for _ in range(1 + DEPTH)]
        for s in sequences():
            model(s["input_ids"], torch.arange(s["labels"].size(1))[None], None, labels=s["labels"])
            for ahead, losses in enumerate([seen.pop(), *seen]):
                if (weights := s["loss_mask"][0, ahead:]).any():
                    terms[ahead].append(
                        [(losses[0, : len(weights)] * weights).sum(), weights.sum()]
                    )
            seen.clear()
        main, *further = (
            {
                "token_mean": sum(total for total, _ in term) / sum(count for _, count in term),
                "sequence_mean": sum(total / count for total, count in term) / len(term),
                "sum": sum(total for total, _ in term),
            }[reduction]
            for term in terms
        )
        (main + FACTOR * (predicted := sum(further) / DEPTH)).backward()
        norm = torch.nn.utils.get_total_norm([p.grad for p in model.parameters()])
        return main.item(), predicted.item(), norm.item()


def by_train_step(layout, reduction, fields, kind):
    first, *middle, last = sequences()
    packed = {key: torch.cat([s[key] for s in middle], dim=1) for key in first}
    packed["cu_seqlens"] = torch.tensor([0, *LENGTHS[1:-1]]).cumsum(0)
    padded = {key: torch.nn.functional.pad(value, (2, 1)) for key, value in last.items()}
    padded["attention_mask"] = torch.nn.functional.pad(torch.ones_like(last["labels"]), (2, 1))
    with ProcessGroupCollection.create(layout, timeout=60) as groups:
        model = built(groups, kind, **fields)()
        batch = own_share([first, packed, padded], groups)
        result = train_step(model, get_optimizer(model, {"lr": 1e-3}), batch, reduction=reduction)
        return result.loss, result.metrics["mtp_loss"], result.grad_norm


@pytest.mark.parametrize(
    ("layout", "reduction", "model", "how", "kind"),
    [
        (Layout(2), "token_mean", {}, {"calculate_per_token_loss": True}, GPTModel),
        (Layout(tp=2, cp=2), "sequence_mean", {}, RECOMPUTE, GPTModel),
        (Layout(4, pp=2, vpp=2, ep=2), "sum", MOE | {"num_layers": 4}, {}, GPTModel),
        (Layout(tp=2), "token_mean", {}, {}, OwnEnding),
    ],
    ids=str,
)
def test_it_is_masked_and_the_same_however_the_batch_is_cut(layout, reduction, model, how, kind):
    (expected,) = run_ranks(by_autograd, 1, reduction, model)
    found = run_ranks(by_train_step, layout.world_size, layout, reduction, model | how, kind)
    torch.testing.assert_close(found, [expected] * layout.world_size, rtol=1e-5, atol=0)


@pytest.mark.ranks(1)
def test_it_keeps_its_weight_beside_a_normalised_sum_and_needs_no_labels():
    def step(microbatch, **options):
        model = built(groups)()
        result = train_step(model, get_optimizer(model, {"lr": 1e-3}), [microbatch], **options)
        return result.metrics["mtp_loss"], result.grad_norm

    with ProcessGroupCollection.create(Layout()) as groups:
        (whole,) = global_batch(0, [(2, 8)])
        summed = step(whole, reduction="sum", loss_fn=lambda values, _: -values / 16)
        assert summed == pytest.approx(step(whole), rel=1e-5)
        silent = {"output_fn": lambda logits, *_: logits[..., 0] * 0}
        known = whole | {"loss_mask": (torch.arange(8) < 7).expand(2, 8)}
        found = step({"input_ids": whole["input_ids"]}, **silent)
        assert found == pytest.approx(step(known, **silent), rel=1e-5)
