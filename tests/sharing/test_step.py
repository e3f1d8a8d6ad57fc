"""A step that shares prefixes, against the same step without."""

import functools
import logging
import random
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from megatron.core.models.gpt import GPTModel
from megatron.core.transformer.mlp import MLP

from pgkit import ConfigError, Layout, ProcessGroupCollection
from pgkit.testing import run_ranks
from pgkit.training import (
    Encoder,
    Media,
    MultimodalModel,
    compute_log_probs,
    get_model,
    get_optimizer,
    gpt_layer_spec,
    pack,
    train_step,
    wrap_model,
)
from pgkit.witness import install_witness
from tests.models import DROPOUT, MOE, VOCAB, provider, tiny_config
from tests.sharing import drawn
from tests.training.test_prediction import OwnEnding
from tests.training.test_prediction import built as built_to_predict

RL = {"loss_fn": drawn.policy_loss, "entropy": True}
# So large that a token which is counted wrongly moves a gradient by far more than the tolerance.
BALANCED = MOE | {
    "moe_router_load_balancing_type": ["aux_loss", "seq_aux_loss", "global_aux_loss"],
    "moe_aux_loss_coeff": [3.0, 2.0, 1.0],
    "moe_z_loss_coeff": 1.0,
}
BIASED = MOE | {"moe_router_score_function": "sigmoid", "moe_router_enable_expert_bias": True}


def chunks_on(groups, positions="rope", **fields):
    groups.rng.seed(7)
    provide = provider(tiny_config(groups.layout, **fields), positions=positions)
    return get_model(provide, wrap_with_ddp=False, groups=groups)


def trainable(chunks):
    model = wrap_model(chunks, ddp_config=drawn.WHOLE_GRADIENTS)
    return model, get_optimizer(model, drawn.STILL)


def batch_on(groups, seed=0, budget=40, without=()):
    samples = drawn.samples_of(random.Random(seed), count=14)
    samples = [{k: v for k, v in each.items() if k not in without} for each in samples]
    return pack(samples, budget, groups=groups, share_prefixes=True)


@pytest.mark.newest
@pytest.mark.ranks(4)
def test_routers_count_every_copy():
    selective = {"recompute_granularity": "selective", "recompute_modules": ["moe", "core_attn"]}
    for layout, fields in (
        (Layout(4, tp=2, cp=2, ep=2), BALANCED | selective),
        (Layout(4, pp=2, vpp=2, ep=2), BALANCED | drawn.RECOMPUTE),
        (Layout(4, tp=2, cp=2, ep=4, expt_tp=1), BIASED),
    ):
        with ProcessGroupCollection.create(layout, timeout=120) as groups:
            model, optimizer = trainable(chunks_on(groups, **fields))
            drawn.assert_sharing_changes_nothing(model, optimizer, batch_on(groups), **RL)


def step_with_counting_routers(layout):
    """One group, which stays whole, and so leaves other replicas and virtual stages idle."""
    rows = [torch.tensor([3, 4, 5, 6, 7, answer, 9]) for answer in (10, 11, 12)]
    samples = [{"input_ids": row[:-1], "labels": row[1:]} for row in rows]
    with ProcessGroupCollection.create(layout, timeout=60) as groups:
        model, optimizer = trainable(chunks_on(groups, num_layers=4, **BALANCED | BIASED))
        batch = pack(samples, 99, groups=groups, share_prefixes=True)
        assert len(batch) == (groups.dp.rank() == 0)
        norm = train_step(model, optimizer, batch).grad_norm
        return norm, model[0].module.decoder.layers[0].mlp.router.expert_bias.cpu()


@pytest.mark.newest
def test_routers_count_nothing_for_a_replica_that_has_no_tree():
    (expected,) = run_ranks(step_with_counting_routers, 1, Layout())
    found, *_ = run_ranks(step_with_counting_routers, 4, Layout(4, pp=2, vpp=2, ep=2))
    assert expected[1].any()
    torch.testing.assert_close(found, expected, atol=1e-5, rtol=0)


@pytest.mark.patches
@pytest.mark.ranks(1)
def test_each_token_enters_once_and_routes_that_differ_are_not_shared():
    with ProcessGroupCollection.create(Layout()) as groups:
        model, optimizer = trainable(chunks_on(groups, **BIASED))
        (batch,) = batch_on(groups, budget=999)
        with drawn.counting_tokens(model) as counts:
            (shared,) = compute_log_probs(model, [batch], routing=True)
        (whole,) = compute_log_probs(model, drawn.unshared([batch]), routing=True)
        assert counts == [drawn.size_of(drawn.rows_in(batch))]
        assert shared.routed_experts.equal(whole.routed_experts)

        counted = []
        router = model[0].module.decoder.layers[0].mlp.router
        with router.register_forward_hook(
            lambda *_: counted.append(router.local_tokens_per_expert.clone())
        ):
            for each in ([batch], drawn.unshared([batch])):
                drawn.outcome(model, optimizer, each)
        assert counted[1].equal(counted[3])
        assert counted[1].sum() == 2 * batch["input_ids"].numel()

        batch["routed_experts"] = routes = shared.routed_experts.clone()
        routes[0, ::2] = routes[0, ::2].flip(-1)  # the same experts
        assert drawn.outcome(model, optimizer, [batch])[1] == counts[0]
        routes[0, 1::5] = (routes[0, 1::5] + 1) % 4
        drawn.assert_sharing_changes_nothing(model, optimizer, [batch], **RL)


@pytest.mark.slow
@pytest.mark.verl_lane
@pytest.mark.ranks(4)
def test_prediction_layers_and_other_endings():
    def chosen_logit(logits, labels):
        return logits.gather(2, labels[..., None] % logits.size(2))[..., 0]

    OwnEnding.shares_prefixes = True
    with ProcessGroupCollection.create(Layout(4, tp=2, cp=2), timeout=120) as groups:
        batch = batch_on(groups, without=["temperature"])
        for kind in (GPTModel, OwnEnding):
            model, optimizer = trainable(built_to_predict(groups, kind)(wrap_with_ddp=False))
            drawn.assert_sharing_changes_nothing(model, optimizer, batch)
        ids = torch.tensor([[*range(3, 23), answer, 9] for answer in range(30, 38)])
        rows, seen = {"input_ids": ids[:, :-1], "labels": ids[:, 1:], "share_prefixes": True}, []
        head = model[0].module.output_layer
        with head.register_forward_hook(lambda _layer, _inputs, out: seen.append(len(out[0]))):
            train_step(model, optimizer, [rows])
        assert 0 < max(seen) * groups.cp.size() < rows["labels"].numel() / 2
    with ProcessGroupCollection.create(Layout(4, pp=2, cp=2), timeout=120) as groups:
        model, optimizer = trainable(chunks_on(groups, positions="learned_absolute"))
        batch = batch_on(groups, without=["temperature"])
        options = {"output_fn": chosen_logit, "loss_fn": drawn.policy_loss}
        drawn.assert_sharing_changes_nothing(model, optimizer, batch, **options)


@pytest.mark.ranks(4)
def test_the_witness_sees_each_sample():
    for layout in (Layout(4, tp=2, pp=2), Layout(4, tp=2, cp=2)):
        with ProcessGroupCollection.create(layout, timeout=120) as groups:
            witness = install_witness(chunks := chunks_on(groups), capacity=8)
            model, optimizer = trainable(chunks)
            prompt, ids = list(range(3, 12)), witness.allocate(6, optimizer=optimizer)
            rows = [[*prompt, 20, 21], [*prompt, 22], prompt[:4], [*prompt, 22], [*prompt, 23]]
            samples = [
                {"input_ids": torch.tensor(row), "labels": torch.tensor(row) + 1}
                | {"witness_ids": own, "loss_mask": float(own != 4), "advantage": float(own != 0)}
                for own, row in enumerate(rows)
            ]
            batch = pack(samples, 13, groups=groups, share_prefixes=True)
            train_step(model, optimizer, batch, **RL)
            assert len(batch) == 1
            assert witness.audit(ids).missing == [4, 5]  # one is masked, and one was left out
            assert witness.audit(ids[:4]).ok


class Shifting(MLP):
    def forward(self, hidden, **options):
        return super().forward(hidden + hidden.roll(1, 0), **options)


class Nudged(GPTModel):
    shares_prefixes = True

    def forward(self, *args, nudge=None, **kwargs):
        with self.embedding.register_forward_hook(lambda *seen: seen[2] + nudge.T[..., None]):
            return super().forward(*args, **kwargs)


@pytest.mark.ranks(2)
def test_what_cannot_share_is_computed_whole_and_the_log_says_why():
    log = logging.getLogger("pgkit.training")
    with ProcessGroupCollection.create(Layout(2, pp=2), timeout=60) as groups:
        mixing = chunks_on(groups)
        if is_last := groups.pp.rank() == 1:
            mixing[0].decoder.layers[0].mlp.__class__ = Shifting
        replaced = chunks_on(groups)
        mlp = replaced[0].decoder.layers[0].mlp
        mlp.forward = functools.partial(MLP.forward, mlp)
        dropping = chunks_on(groups, **MOE, moe_expert_capacity_factor=0.5)
        for chunks, reason in (
            (mixing, "decoder.layers.0.mlp is a Shifting" if is_last else None),
            (replaced, "another forward"),
            (dropping, "moe_expert_capacity_factor=0.5"),
        ):
            model, optimizer = trainable(chunks)
            with mock.patch.object(log, "warning") as warning:
                drawn.assert_sharing_changes_nothing(
                    model, optimizer, batch_on(groups), saves=False
                )
            assert [reason in call.args[1] for call in warning.mock_calls] == [True] * bool(reason)

        model, optimizer = trainable(chunks_on(groups))
        batch = batch_on(groups)
        for bad, message in (
            (drawn.unshared(batch) if is_last else batch, "different share_prefixes"),
            ([batch[0] | {"share_prefixes": "perhaps"}], "share_prefixes='perhaps'"),
        ):
            with pytest.raises(ConfigError, match=message):
                train_step(model, optimizer, bad)
        dist.barrier()


@pytest.mark.ranks(1)
def test_padded_rows_share_too_where_the_models_own_input_is_equal():
    with ProcessGroupCollection.create(Layout()) as groups:
        config = tiny_config(groups.layout)
        groups.rng.seed(1)
        chunks = get_model(
            lambda **place: Nudged(config, gpt_layer_spec(config), VOCAB, 64, **place),
            wrap_with_ddp=False,
            groups=groups,
        )
        model, optimizer = trainable(chunks)
        ids = torch.tensor([[0, 0, 4, 5, 6, 7], [4, 5, 6, 8, 0, 0], [0, 4, 5, 6, 7, 9]])
        nudge = torch.zeros(ids.shape).index_put_(
            (torch.tensor(2), torch.tensor(3)), torch.ones(())
        )
        batch = {"input_ids": ids, "labels": ids + 1, "attention_mask": ids > 0, "nudge": nudge}
        batch["share_prefixes"] = True
        drawn.assert_sharing_changes_nothing(model, optimizer, [batch])
        assert drawn.outcome(model, optimizer, [batch])[1] == 4 + 1 + 3


@pytest.mark.ranks(1)
def test_copies_have_one_dropout_mask_and_recomputation_draws_it_again():
    def loss_fn(values, _):
        seen.append(values.detach().cpu().view(2, 6))
        return -values

    ids, seen, norms = torch.tensor([[3, 4, 5, 6, 7, 8], [3, 4, 5, 6, 9, 8]]), [], []
    batch = [{"input_ids": ids, "labels": ids + 1, "share_prefixes": True}]
    with ProcessGroupCollection.create(Layout()) as groups:
        for fields in (DROPOUT, DROPOUT | drawn.RECOMPUTE, {}):
            model, optimizer = trainable(chunks_on(groups, **fields))
            norms.append(train_step(model, optimizer, batch, loss_fn=loss_fn).grad_norm)
    assert seen[0][0, :4].equal(seen[0][1, :4])
    assert not torch.allclose(seen[0], seen[2], atol=1e-3)
    assert norms[0] == pytest.approx(norms[1], abs=1e-5)


@pytest.mark.ranks(1)
def test_an_image_that_several_turns_have_is_counted_and_encoded_once():
    def turn(ids, *images):
        ids = torch.tensor(ids)
        return {"input_ids": ids, "labels": ids % 7, "images": [each.clone() for each in images]}

    class Tower(torch.nn.Linear):
        def forward(self, image):
            encoded.append(int(image.sum()))
            return super().forward(image)

    one, two, encoded = torch.ones(2, 3), torch.full((2, 3), 2.0), []
    samples = [turn([5, 1, 1, 6], one), turn([5, 1, 1, 6, 1, 1, 7], one, two)]
    samples += [turn([5, 1, 1, 6, 1, 1, 8], one, one), turn([5, 1, 1, 6], two), turn([5, 9])]
    size = 7 + 3 + 3 + 1
    with ProcessGroupCollection.create(Layout()) as groups:
        encoders = {"vision": Encoder(Tower(3, 32), Media("images", token_id=1, rows=2))}
        model = MultimodalModel(chunks_on(groups), encoders, groups=groups)
        model, optimizer = trainable(model)
        assert len(pack(samples, size - 1, groups=groups, share_prefixes=True)) == 2
        (batch,) = pack(samples, size, groups=groups, share_prefixes=True)
        with drawn.counting_tokens(model) as counts:
            compute_log_probs(model, [batch])
        assert (counts, sorted(encoded)) == ([size], [6, 6, 12, 12])
        drawn.assert_sharing_changes_nothing(model, optimizer, [batch])
