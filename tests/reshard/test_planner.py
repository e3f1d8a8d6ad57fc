"""The plan, played out on tensors in one process."""

import itertools
import math
from collections import Counter

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from pgkit import ConfigError
from pgkit.tensors.box import Box
from pgkit.tensors.transfer.holdings import Block, Holdings, pack_blocks, unpack_blocks
from pgkit.tensors.transfer.planner import plan_rank
from pgkit.tensors.transfer.rounds import RoundCuts, rounds_of
from pgkit.tensors.transfer.streams import ALIGNMENT

RANKS = range(5)
DTYPES = st.sampled_from([("float32", 4), ("bfloat16", 2), ("int64", 8)])


@st.composite
def spread(draw, key, shape, padded):
    """A tensor cut on a grid, with each part on some ranks."""
    dtype = draw(DTYPES)
    spans = []
    for size in shape:
        cuts = sorted({0, size, *draw(st.lists(st.integers(0, size), max_size=2))})
        spans.append([(start, stop - start) for start, stop in itertools.pairwise(cuts)])
    placed = []
    for cell in itertools.product(*spans):
        box = Box(tuple(start for start, _ in cell), tuple(length for _, length in cell))
        ranks = draw(st.sets(st.sampled_from(RANKS), min_size=1, max_size=3))
        placed += [(rank, Block(key, shape, box, *dtype, padded)) for rank in ranks]
    return placed


@st.composite
def moves(draw):
    held, needed = [], []
    for key in "abc"[: draw(st.integers(1, 3))]:
        shape = tuple(draw(st.lists(st.integers(1, 24), max_size=3)))
        padded = bool(shape) and draw(st.booleans())
        other = (draw(st.integers(1, 24)), *shape[1:]) if padded else shape
        held += draw(spread(key, shape, padded))
        needed += draw(spread(key, other, padded))
    return [[[b for at, b in side if at == rank] for rank in RANKS] for side in (held, needed)]


def plans_of(held, needed, **options):
    sides = [Holdings(([rank], own) for rank, own in enumerate(side)) for side in (held, needed)]
    return [plan_rank(r, held[r], needed[r], *sides, **options) for r in range(len(held))]


def mask(block, shape):
    inside = torch.zeros(shape, dtype=torch.bool)
    inside[block.box.slices_in(Box.whole(shape))] = True
    return inside


@settings(max_examples=80)
@given(moves(), st.integers(1024, 8192))
def test_rounds_match_fit_a_bucket_and_write_each_element_once(move, bucket):
    held, needed = move
    plans = plans_of(held, needed)
    load = max(plan.sent_bytes + plan.received_bytes for plan in plans)
    cuts = RoundCuts.of(bucket, load, max(len(plan.sends) + len(plan.receives) for plan in plans))
    waiting = [rounds_of(plan, cuts) for plan in plans]
    assert all(sum(m.nbytes for m in one) <= bucket for own in waiting for one in own)

    writes = [{b: torch.zeros(b.box.shape, dtype=torch.int) for b in own} for own in needed]

    def write(rank, block, box, start=0, stop=None):
        hit = torch.zeros(box.numel, dtype=torch.int)
        hit[start:stop] = 1
        writes[rank][block][box.slices_in(block.box)] += hit.view(box.shape)

    def between(rank, peer, outgoing):
        messages = waiting[rank][0] if waiting[rank] else []
        return [m.segments for m in messages if (m.peer, m.outgoing) == (peer, outgoing)]

    # As strict as NCCL at its worst: a round ends only together with its peers' present rounds.
    while any(waiting):
        ready = {rank for rank in RANKS if waiting[rank]}
        while stuck := {
            rank
            for rank in ready
            for m in waiting[rank][0]
            if m.peer not in ready
            or between(rank, m.peer, m.outgoing) != between(m.peer, rank, not m.outgoing)
        }:
            ready -= stuck
        assert ready, "deadlock"
        for rank in ready:
            for message in waiting[rank].pop(0):
                for s in message.segments:
                    if message.outgoing:
                        assert s.piece.source in held[rank]
                    else:
                        write(rank, s.piece.target, s.piece.box, s.start, s.stop)
    for rank, plan in enumerate(plans):
        for piece in plan.copies:
            assert piece.source in held[rank]
            write(rank, piece.target, piece.box)
        for block, box in plan.zeros:
            write(rank, block, box)
    assert all((count == 1).all() for own in writes for count in own.values())


@settings(max_examples=50)
@given(moves())
def test_a_rank_receives_only_what_it_lacks_in_the_narrower_dtype(move):
    held, needed = move
    source = {block.key: block for own in held for block in own}
    for rank, plan in enumerate(plans_of(held, needed)):
        lacking = 0
        for block in needed[rank]:
            whole = source[block.key]
            absent = mask(block, whole.global_shape)
            for own in (own for own in held[rank] if own.key == block.key):
                absent &= ~mask(own, whole.global_shape)
            lacking += int(absent.sum()) * min(block.itemsize, whole.itemsize)
        assert plan.received_bytes == lacking


def rows(start, stop, of=8, key="w", width=4, padded=False):
    return Block(key, (of, width), Box((start, 0), (stop - start, width)), "float32", 4, padded)


@settings(max_examples=30)
@given(st.integers(1, 9), st.integers(1, 9), st.integers(1, 1000))
def test_replicas_send_equal_shares(senders, receivers, length):
    blocks = [rows(0, length, of=length, width=3), rows(0, 1, of=1, key="small")]
    held, needed = [blocks] * senders + [[]] * receivers, [[]] * senders + [blocks] * receivers
    plans = plans_of(held, needed)
    share = receivers * sum(block.nbytes for block in blocks) / senders
    assert all(abs(plan.sent_bytes - share) <= ALIGNMENT for plan in plans[:senders])
    assert sum(len(plan.sends) for plan in plans) < senders + receivers


@pytest.mark.parametrize(
    ("held", "wanted", "message"),
    [
        ([rows(0, 3), rows(4, 8)], rows(2, 8), r"w exactly once.*\(2, 0\).*\(1, 0\) is in no part"),
        ([rows(0, 5), rows(4, 8)], rows(0, 8), r"w exactly once.*\(4, 0\) is in 2 parts"),
        ([rows(0, 4), rows(3, 7)], rows(0, 8), "w exactly once"),  # the counts add up
        ([rows(0, 8, key="weigth")], rows(0, 8, key="weight"), "has weight.*mean 'weigth'"),
        ([rows(0, 8)], rows(0, 4, of=4), r"w has shape \(8, 4\) in the source and \(4, 4\)"),
        ([rows(0, 8)], rows(0, 8, width=2, padded=True), r"w has shape \(8, 4\)"),
        ([rows(0, 8)], rows(0, 11, of=11, padded=True), r"\(11, 4\) in the target.*same model"),
        ([rows(0, 8, padded=True)], rows(0, 11, of=11, padded=True), "vocab_size="),
        ([rows(0, 4), rows(4, 8, of=9)], rows(0, 8), "on some of the source's ranks"),
    ],
)
def test_a_source_that_cannot_fill_the_target_is_named(held, wanted, message):
    with pytest.raises(ConfigError, match=message):
        plans_of([held], [[wanted]], one_vocabulary=False)


def test_a_bucket_too_small_to_keep_to_is_refused():
    with pytest.raises(ConfigError, match=r"bucket_bytes=100 is too small.*Give 384 or more"):
        RoundCuts.of(100, 10_000, 3)


@settings(max_examples=10)
@given(moves())
def test_an_inventory_is_the_same_bytes_in_any_order(move):
    blocks = move[0][0]
    assert pack_blocks(blocks) == pack_blocks(blocks[::-1] * 2)
    assert Counter(unpack_blocks(pack_blocks(blocks))) == Counter(blocks)


def test_one_rank_of_1024_looks_only_at_its_own_pieces(monkeypatch):
    def side(parts):
        cuts = [
            rows(part * 2048 // parts, (part + 1) * 2048 // parts, 2048) for part in range(parts)
        ]
        return cuts, Holdings((range(part, 1024, parts), [cuts[part]]) for part in range(parts))

    (held, source), (needed, target) = side(512), side(128)
    looked, intersect = [], Box.intersect
    monkeypatch.setattr(Box, "intersect", lambda a, b: looked.append(a) or intersect(a, b))
    plan = plan_rank(700, [held[700 % 512]], [needed[700 % 128]], source, target)
    assert plan.received_bytes == math.prod((16, 4, 4))
    assert len(looked) == 4 + 1
