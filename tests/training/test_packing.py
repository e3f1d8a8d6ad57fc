import pytest
import torch
import torch.distributed as dist
from hypothesis import example, given
from hypothesis import strategies as st

from pgkit import ConfigError, Layout, ProcessGroupCollection
from pgkit.training import compute_log_probs, pack, train_step, unpack
from pgkit.training.bins import plan
from tests.models import MOE, build, global_batch, own_share

BUDGET = 20


@given(st.lists(st.integers(1, BUDGET), max_size=60), st.integers(1, 5), st.integers(1, 3))
@example([10, 3, 3, 3], 2, 2)
def test_every_sample_is_placed_once_within_the_budget_with_no_needless_filler(
    lengths, replicas, multiple
):
    hands = plan(lengths, BUDGET, replicas, multiple)
    bins = [each for hand in hands for each in hand]
    assert sorted(index for each in bins for index in each) == list(range(len(lengths)))
    assert all(0 < sum(lengths[index] for index in each) <= BUDGET for each in bins)
    count = -(-max(map(len, hands)) // multiple) * multiple
    assert (len(hands), len(bins)) == (replicas, min(count * replicas, len(lengths)))
    loads = [sum(lengths[index] for each in hand for index in each) for hand in hands]
    assert max(loads) - min(loads) <= BUDGET


def test_many_samples_fill_their_microbatches_and_replicas_evenly():
    lengths = torch.randint(1, 900, (3000,), generator=torch.Generator().manual_seed(0)).tolist()
    hands = plan(lengths, 4096, 8)
    loads = [sum(lengths[index] for each in hand for index in each) for hand in hands]
    assert sum(map(len, hands)) * 4096 < 1.03 * sum(lengths)
    assert max(loads) < 1.01 * min(loads)


def samples():
    rows = global_batch(0, [(1, length) for length in (9, 3, 14, 6, 1, 8, 11)])
    return [
        {key: value[0] for key, value in row.items()}
        | {"temperature": 1 + number / 4, "name": f"s{number}"}
        for number, row in enumerate(rows)
    ]


def dpo(values, microbatch):
    sums = torch.segment_reduce(values[0], "sum", offsets=microbatch["cu_seqlens"])
    return -torch.nn.functional.logsigmoid(sums[::2] - sums[1::2]).mean()


@pytest.mark.ranks(2)
def test_pairs_share_a_row_in_their_order_and_bad_ones_are_refused_on_all_ranks():
    with ProcessGroupCollection.create(Layout(2), timeout=60) as groups:
        model, optimizer = build(groups)
        given = [s | {"pair": label} for s, label in zip(samples()[:6], "abcacb", strict=True)]
        batch = pack(given, 16, groups=groups, keep_together="pair")
        dist.all_gather_object(rows := [None] * 2, [m["sample_indices"].tolist() for m in batch])
        assert sorted(rows[0] + rows[1]) == [[0, 3], [1, 5], [2, 4]]
        sums = [v.sum() for v in unpack(compute_log_probs(model, batch), batch, groups=groups)]
        margins = torch.stack([sums[a] - sums[b] for a, b in rows[0] + rows[1]])
        step = train_step(model, optimizer, batch, loss_fn=dpo, reduction="sequence_mean")
        assert step.loss == pytest.approx(-torch.sigmoid(margins).log().mean().item(), abs=1e-5)

        (row,) = pack(given * 2, 999, groups=groups, keep_together="pair")
        assert row["pair"] == sorted(row["pair"], key=row["pair"].index)
        assert pack([], 16, groups=groups, keep_together="pair") == []
        numbered = [
            s | {"pair": torch.tensor(n // (1 + dist.get_rank()))} for n, s in enumerate(given)
        ]
        for bad, budget, key, message in (
            (given, 14, "pair", "pair='a' and 15 tokens together"),
            (given, 16, "pairs", "keep_together='pairs'"),
            (given, 16, True, "keep_together=True is not a key"),
            (given, 16, "temperature", "Sample 0's temperature is 1.0"),
            (given, 16, "labels", "an integer or a string"),
            (numbered, 99, "pair", "differ in keep_together"),
        ):
            with pytest.raises(ConfigError, match=message):
                pack(bad, budget, groups=groups, keep_together=key)


@pytest.mark.newest
@pytest.mark.ranks(4)
def test_packed_samples_score_and_train_as_they_do_alone():
    with ProcessGroupCollection.create(Layout(4, pp=2, vpp=2, ep=2), timeout=60) as groups:
        model, optimizer = build(groups, **MOE)
        given = samples()
        alone = [s | {key: s[key][None] for key in ("input_ids", "labels")} for s in given]
        batch = pack(given, 16, groups=groups)
        assert len(batch) == 2
        assert all(m["name"] == [f"s{i}" for i in m["sample_indices"]] for m in batch)
        both = {"entropy": True, "routing": True}
        found = unpack(compute_log_probs(model, batch, **both), batch, groups=groups)
        for own, expected in zip(found, compute_log_probs(model, alone, **both), strict=True):
            for name in ("log_probs", "entropy", "routed_experts"):
                torch.testing.assert_close(getattr(own, name), getattr(expected, name)[0])
        ids = unpack([m["input_ids"] for m in batch], batch, groups=groups)
        torch.testing.assert_close(ids, [s["input_ids"] for s in given], check_device=False)

        replayed = [
            s | {"routed_experts": f.routed_experts} for s, f in zip(given, found, strict=True)
        ]
        options = {"reduction": "sequence_mean"}
        got = train_step(model, optimizer, pack(replayed, 30, groups=groups), **options)
        expected = train_step(*build(groups, **MOE), own_share(alone, groups), **options)
        assert (got.loss, got.grad_norm) == pytest.approx((expected.loss, expected.grad_norm), 1e-5)


@pytest.mark.ranks(2)
def test_what_cannot_be_packed_is_named_on_every_rank():
    good = samples()
    cases = [
        (good, 13, "Sample 2 has 14 tokens, and max_tokens=13"),
        (good, 0, "max_tokens=0"),
        (good[0], 16, "samples is a dict"),
        (good[:-1], 16, "different samples"),
        ([*good, {"input_ids": torch.ones(2)}], 16, "Sample 7 has the keys"),
        ([*good, good[0] | {"labels": torch.ones(2)}], 16, r"Sample 7's labels is of shape \[2\]"),
        ([good[0] | {"input_ids": [1, 2]}], 16, "Sample 0's input_ids is of list"),
        ([good[0] | {"uid": 2**63 + 5}], 16, "uid holds a number that no tensor can"),
        ([good[0] | {"cu_seqlens": 1}], 16, "pack adds itself"),
    ]
    with ProcessGroupCollection.create(Layout(2), timeout=60) as groups, groups.activate():
        for each, budget, message in cases:
            with pytest.raises(ConfigError, match=message):
                pack(*(each, budget) if dist.get_rank() else (good, 16))
        assert pack([], 4) == unpack([], []) == []
        padded = {"input_ids": torch.arange(6), "attention_mask": torch.arange(6) < 2}
        assert [m["input_ids"].shape for m in pack([padded] * 4, "4")] == [(1, 12)]
        batch = pack(good, 16)
        values = [microbatch["labels"] for microbatch in batch]
        with pytest.raises(ConfigError, match=r"Sample \d is missing"):
            unpack(values[1:], batch[1:])
        with pytest.raises(ConfigError, match="whose shape starts with"):
            unpack([value[0] for value in values], batch)
        batch = pack([{"input_ids": torch.arange(4), "advantage": a} for a in (0, 0.5, 1, 1)], 4)
        assert {microbatch["advantage"].dtype for microbatch in batch} == {torch.float32}
        batch = [microbatch for microbatch in batch if 3 not in microbatch["sample_indices"]]
        with pytest.raises(ConfigError, match="Sample 3 is missing"):
            unpack([microbatch["advantage"] for microbatch in batch], batch)
