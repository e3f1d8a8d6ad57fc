"""How `pack` deals out trees."""

import random

import numpy as np
import pytest
import torch
import torch.distributed as dist
from hypothesis import given
from hypothesis import strategies as st

from pgkit import ConfigError, Layout, ProcessGroupCollection
from pgkit.training import pack
from pgkit.training.trees import plan_trees
from tests.sharing.drawn import rows_in, size_of

ROWS = st.lists(st.lists(st.integers(0, 2), min_size=1, max_size=8), min_size=1, max_size=40)


def planned(rows, budget, replicas, multiple=1, bundles=()):
    keys = [np.array(row, dtype=np.int32)[:, None] for row in rows]
    return plan_trees(keys, bundles, budget, replicas, multiple)


def work_of(hands, rows):
    return [sum(size_of([rows[n] for n in each]) for each in hand) for hand in hands]


def groups_of(count, opening=0, prompt=40, answer=10):
    draw = random.Random(0)

    def words(most):
        return [draw.randrange(10**6) for _ in range(draw.randint(most // 2, most))]

    prompts = [[7] * opening + words(prompt) for _ in range(count)]
    return [each + words(answer) for _ in range(8) for each in prompts]


@given(ROWS, st.integers(16, 40), st.integers(1, 4), st.integers(1, 2), st.booleans())
def test_every_sample_is_placed_once_within_the_budget(rows, budget, replicas, multiple, in_pairs):
    pairs = [list(range(len(rows)))[at : at + 2] for at in range(0, len(rows), 2)] * in_pairs
    if (hands := planned(rows, budget, replicas, multiple, pairs)) is None:
        assert in_pairs or size_of(rows) == sum(map(len, rows))
        return
    bins = [each for hand in hands for each in hand]
    assert sorted(n for each in bins for n in each) == list(range(len(rows)))
    assert all(0 < size_of([rows[n] for n in each]) <= budget for each in bins)
    assert all(any({*pair} <= {*each} for each in bins) for pair in pairs)
    for first in range(3) if replicas == 1 and not in_pairs else ():
        tree = {n for n, row in enumerate(rows) if row[0] == first}
        if size_of([rows[n] for n in tree]) <= budget:
            assert any(tree <= {*each} for each in bins)


@pytest.mark.parametrize("opening", [0, 1, 100])
def test_groups_stay_whole_and_replicas_are_even_behind_a_common_opening(opening):
    rows = groups_of(64, opening)
    for budget in (500, 10**5):
        hands = planned(rows, budget, 4)
        bins, work = [each for hand in hands for each in hand], work_of(hands, rows)
        assert sum(len({n % 64 for n in each}) for each in bins) == 64
        assert len(set(map(len, hands))) == 1
        assert max(work) < 1.08 * min(work)
        assert sum(work) == size_of(rows) + opening * (len(bins) - 1)
        assert budget > 500 or sum(work) > 0.8 * budget * len(bins)


def test_one_group_stays_on_one_replica_and_is_cut_as_seldom_as_the_budget_allows():
    rows = [[1] * 50 + [answer] * 10 for answer in range(2, 10)]
    assert work_of(planned(rows, 130, 2), rows) == [130, 0]
    assert work_of(planned(rows, 129, 2), rows) == [90, 90]
    assert work_of(planned(rows, 80, 1), rows) == [3 * 50 + 80]


@pytest.mark.parametrize(("prompts", "replicas"), [(1, 8), (8, 32), (9, 8)])
def test_sharing_is_never_much_slower_than_not_sharing(prompts, replicas):
    rows = groups_of(prompts, prompt=40, answer=100)
    work = work_of(planned(rows, 3000, replicas), rows)
    assert max(work) <= 1.25 * max(sum(map(len, rows)) / replicas, *map(len, rows))


def test_a_tree_may_be_as_deep_as_it_has_samples():
    rows = [[0] * depth + [1] for depth in range(1500)]
    assert planned(rows, 3000, 1) == [[list(range(1500))]]


@pytest.mark.ranks(2)
def test_pack_counts_what_the_model_reads():
    def packed(samples, budget, **options):
        own = pack(samples, budget, groups=groups, **{"share_prefixes": True} | options)
        dist.all_gather_object(everyone := [None] * 2, own)
        return [microbatch for each in everyone for microbatch in each]

    rows = [[3, 4, 5, 6, 7, answer] for answer in (8, 9, 10, 11)]
    samples = [{"input_ids": torch.tensor(row), "pair": n % 2} for n, row in enumerate(rows)]
    with ProcessGroupCollection.create(Layout(2), timeout=60) as groups:
        samples[1]["input_ids"] = samples[1]["input_ids"].int()
        (whole,) = packed(samples, 9, share_prefixes="true")
        assert rows_in(whole) == rows
        assert whole["share_prefixes"]

        pairs = packed(samples, 7, keep_together="pair")
        assert sorted(each["sample_indices"].tolist() for each in pairs) == [[0, 2], [1, 3]]

        padded = [torch.tensor([0] * n + row) for n, row in enumerate(rows)]
        assert (
            len(packed([{"input_ids": ids, "attention_mask": ids > 0} for ids in padded], 9)) == 1
        )

        counted = [{"position_ids": torch.arange(len(ids))} for ids in padded]
        pairs = zip(padded, counted, strict=True)
        assert (
            len(packed([{"input_ids": x, "attention_mask": x > 0} | p for x, p in pairs], 9)) == 1
        )

        experts = [torch.tensor(each).byte() for each in ([0, 3], [1, 2], [3, 0], [2, 1])]
        routed = [
            s | {"routed_experts": e.expand(6, 2, 2)} for s, e in zip(samples, experts, strict=True)
        ]
        assert sorted(each["sample_indices"].tolist() for each in packed(routed, 9)) == [
            [0, 2],
            [1, 3],
        ]

        apart = [{"input_ids": torch.tensor(row[::-1])} for row in rows]
        assert not any(each["share_prefixes"] for each in packed(apart, 12))
        assert packed([], 9) == []
        for bad, budget, options, message in (
            (samples, 5, {}, "Sample 0 has 6 tokens"),
            (samples, 6, {"keep_together": "pair"}, "pair=0 and 7 tokens together"),
            (samples, 9, {"share_prefixes": "pair"}, "share_prefixes='pair'"),
            (apart, 9, {"share_prefixes": dist.get_rank() == 0}, "or share_prefixes"),
            ([samples[0] | {"share_prefixes": True}], 9, {}, "which pack adds itself"),
        ):
            with pytest.raises(ConfigError, match=message):
                packed(bad, budget, **options)
