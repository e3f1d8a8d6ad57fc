"""The choice of a layout, of a source and of whom to blame, without processes."""

import contextlib
import itertools

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pgkit import Layout, LayoutError
from pgkit.recovery import RecoveryError, largest_layout
from pgkit.recovery.blame import MAX_ATTEMPTS, fatal_error
from pgkit.recovery.plan import HeldState, RankReport, StateVersion, choose_source
from pgkit.testing import layouts

SIZES = ("tp", "pp", "cp", "ep", "expt_tp")


@st.composite
def losses(draw):
    layout = draw(layouts(12))
    return layout, draw(st.lists(st.sampled_from(layout.ranks), min_size=1, unique=True))


def all_layouts(like, most):
    for world, *sizes in itertools.product(
        range(1, most + 1), *(range(1, getattr(like, name) + 1) for name in SIZES)
    ):
        named = dict(zip(SIZES, sizes, strict=True))
        tied = named["expt_tp"] == named["tp"] or like.expt_tp != like.tp
        if tied and not any(getattr(like, name) % size for name, size in named.items()):
            with contextlib.suppress(LayoutError):
                yield Layout(world, order=like.order, **named)


@settings(max_examples=60)
@given(losses(), st.integers(1, 4))
def test_no_acceptable_layout_is_larger(loss, least_parts):
    layout, left = loss

    def fits(candidate):
        return candidate.tp * candidate.pp >= least_parts

    worlds = [each.world_size for each in all_layouts(layout, len(left)) if fits(each)]
    if not worlds:
        with pytest.raises(LayoutError, match="accepts no layout"):
            largest_layout(layout, left, fits)
        return
    chosen = largest_layout(layout, left, fits)
    assert chosen.world_size == max(worlds)
    assert fits(chosen)
    assert set(chosen.ranks) <= set(left)
    assert chosen == largest_layout(layout, reversed(left), fits)
    assert not any(getattr(layout, name) % getattr(chosen, name) for name in SIZES)


@settings(max_examples=60)
@given(losses())
def test_by_default_a_rank_holds_no_more_than_before_while_a_replica_fits(loss):
    layout, left = loss
    chosen = largest_layout(layout, left)
    same = [
        each.world_size
        for each in all_layouts(layout, len(left))
        if all(getattr(each, name) == getattr(layout, name) for name in SIZES)
    ]
    if same:
        assert [getattr(chosen, name) for name in SIZES] == [getattr(layout, n) for n in SIZES]
        assert chosen.world_size == max(same)


@pytest.mark.parametrize(
    ("layout", "left", "expected"),
    [
        (Layout(4, tp=2), [0, 2, 3], Layout(tp=2, ranks=[2, 3])),
        (Layout(4, tp=2), [0, 2, 3, 4, 5], Layout(tp=2, ranks=[2, 3, 0, 4])),
        (Layout(4, tp=2, pp=2, vpp=2), [1, 2, 3], Layout(pp=2, vpp=2, ranks=[2, 3])),
        (Layout(2, pp=2, vpp=2), [1], Layout(ranks=[1])),
        (Layout(4, ep=4), [0, 1, 3], Layout(ep=2, ranks=[0, 1])),
    ],
)
def test_layouts_after_a_loss(layout, left, expected):
    assert largest_layout(layout, left) == expected


def reports_of(iterations, replicated=True):
    return {
        rank: RankReport((HeldState(StateVersion(iteration, 0), replicated),))
        for rank, iteration in iterations.items()
    }


@settings(max_examples=60)
@given(losses(), st.data())
def test_the_source_is_the_latest_step_of_which_every_part_survives(loss, data):
    layout, left = loss
    iterations = {rank: data.draw(st.sampled_from([3, 4])) for rank in left}
    whole = [
        iteration
        for iteration in (3, 4)
        if all(
            any(iterations.get(rank) == iteration for rank in replicas)
            for replicas in (*layout.groups("dp_cp"), *layout.groups("expt_dp"))
        )
    ]
    source = choose_source(reports_of(iterations), [layout])
    assert (source and source.version.iteration) == max(whole, default=None)
    assert not source or {iterations[rank] for rank in source.ranks} == {max(whole)}


def test_the_distributed_optimizer_needs_every_rank():
    assert choose_source(reports_of({0: 1, 1: 1}, replicated=False), [Layout(3)]) is None
    assert choose_source(reports_of({0: 1, 1: 1}, replicated=False), [Layout(2)]).ranks == (0, 1)


def test_timeouts_without_a_loss_are_tried_again_but_not_for_ever():
    timeout = RuntimeError("[gloo/transport/tcp/unbound_buffer.cc:78] Timed out")
    reports = {0: RankReport(), 1: RankReport(error=str(timeout))}
    assert fatal_error(reports, timeout, MAX_ATTEMPTS - 1) is None
    error = fatal_error(reports, timeout, MAX_ATTEMPTS)
    assert isinstance(error, RecoveryError)
    assert "rank 1 met [gloo" in str(error)
