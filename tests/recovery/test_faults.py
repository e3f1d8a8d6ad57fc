"""Real ranks are killed and frozen, and the run ends as one without faults does."""

import functools
import os
import signal
import tempfile

import pytest
from hypothesis import Phase, example, given, settings
from hypothesis import strategies as st

from pgkit import Layout
from pgkit.testing import run_ranks
from tests.recovery import faults
from tests.recovery.faults import MOMENTS, Fault, Scenario, run_and_check, struck

LAYOUTS = [Layout(3), Layout(4, tp=2), Layout(4, pp=2), Layout(4, tp=2, pp=2), Layout(4, ep=2)]
SHORT = 4.0  # a frozen rank costs this long


@st.composite
def scenarios(draw):
    layout, moment = draw(st.sampled_from(LAYOUTS)), draw(st.sampled_from(MOMENTS))
    fault = Fault(
        rank=draw(st.sampled_from(layout.ranks)),
        step=draw(st.integers(0, 3)),
        moment=moment,
        kind=draw(st.sampled_from(["kill", "freeze"])),
        delay=draw(st.integers(0, faults.LONGEST_DELAY[moment])),
    )
    return Scenario(
        layout,
        (fault,),
        distributed_optimizer=draw(st.booleans()),
        moe=layout.ep > 1,
        use_every_rank=draw(st.booleans()),
        timeout=SHORT if fault.kind == "freeze" else 60,
    )


@pytest.mark.slow
@settings(max_examples=7, phases=[Phase.explicit, Phase.generate])
@given(scenarios())
@example(Scenario(Layout(4, pp=2), (Fault(0, 3, "save", delay=3),), distributed_optimizer=True))
def test_a_drawn_fault_changes_nothing(scenario):
    with tempfile.TemporaryDirectory() as directory:
        outcomes = run_and_check(scenario, directory)
    for outcome in outcomes:
        if outcome and not outcome.evicted:
            assert any(scenario.faults[0].rank in ranks for ranks in outcome.lost)


def summary(outcome):
    return [(each.lost, each.source, each.iteration) for each in outcome.recoveries]


@pytest.mark.newest
def test_a_replica_drops_out_in_mid_step_and_every_sample_is_trained_on_once(tmp_path):
    outcomes = run_and_check(Scenario(Layout(3), (Fault(0, 3, "backward"),)), tmp_path)
    for outcome in outcomes[1:]:
        assert summary(outcome) == [((0,), "replicas", 3)]
        assert outcome.groups_left == 0
        assert outcome.recoveries[0].layout == Layout(ranks=[1, 2])
        assert outcome.steps == list(range(faults.STEPS))


@pytest.mark.newest
def test_the_distributed_optimizer_goes_back_to_the_checkpoint(tmp_path):
    scenario = Scenario(Layout(2), (Fault(1, 3, "optimizer step"),), distributed_optimizer=True)
    assert summary(run_and_check(scenario, tmp_path)[0]) == [((1,), "checkpoint", 2)]


def test_a_second_optimizer_instance_stands_in_for_a_checkpoint(tmp_path):
    layout, fault = Layout(4, optimizer_instances=2), Fault(1, 3, "backward")
    outcome = run_and_check(Scenario(layout, (fault,), distributed_optimizer=True), tmp_path)[0]
    assert summary(outcome) == [((1,), "replicas", 3)]
    assert outcome.recoveries[0].layout == Layout(ranks=[0, 2, 3])


def test_without_a_checkpoint_a_lost_stage_is_trained_again_from_the_start(tmp_path):
    scenario = Scenario(Layout(2, pp=2, vpp=2), (Fault(1, 1, "forward"),), layers=4)
    assert summary(run_and_check(scenario, tmp_path)[0]) == [((1,), "start", 0)]


def test_a_step_that_only_one_stage_applied_is_not_kept(tmp_path):
    """Rank 0 finishes the step, and rank 1 dies before its own update."""
    scenario = Scenario(Layout(2, pp=2), (Fault(1, 2, "optimizer step"),))
    assert summary(run_and_check(scenario, tmp_path)[0]) == [((1,), "checkpoint", 2)]


def test_a_rank_that_is_left_over_waits_and_steps_in_at_the_next_loss(tmp_path):
    scenario = Scenario(Layout(4, tp=2), (Fault(1, 1, "forward"), Fault(2, 3, "forward")))
    spare, _, _, member = run_and_check(scenario, tmp_path)
    assert summary(member) == [((1,), "replicas", 1), ((2,), "checkpoint", 2)]
    assert spare.recoveries[-1].layout == Layout(tp=2, ranks=[0, 3])


def test_one_spare_takes_a_lost_ranks_place_and_the_other_ends_cleanly(tmp_path):
    scenario = Scenario(Layout(2), (Fault(0, 1, "backward"),), spares=(2, 3))
    _, _, used, unused = run_and_check(scenario, tmp_path)
    assert summary(used) == [((0,), "replicas", 1)]
    assert unused.is_spare
    assert not unused.losses


@pytest.mark.slow
def test_a_spare_notices_when_all_members_are_frozen(tmp_path):
    scenario = Scenario(Layout(1), (Fault(0, 2, "forward", "freeze"),), spares=(1,), timeout=3)
    assert run_and_check(scenario, tmp_path)[1].lost == [(0,)]


@pytest.mark.slow
@pytest.mark.parametrize("moment", ["build", "connect"])
def test_a_second_rank_is_lost_during_the_recovery(moment, tmp_path):
    both = (Fault(0, 3, "forward"), Fault(2, 0, moment, delay=int(moment == "connect")))
    timeout = SHORT if moment == "connect" else 60  # nothing can cut gloo's connecting short
    outcomes = run_and_check(Scenario(Layout(4), both, timeout=timeout), tmp_path)
    assert struck(tmp_path).keys() == {0, 2}
    if moment == "build":
        assert summary(outcomes[1]) == [((0, 2), "replicas", 3)]


def wake(directory):
    for _, pid in struck(directory).values():
        os.kill(pid, signal.SIGCONT)


@pytest.mark.slow
@pytest.mark.parametrize("moment", ["backward", "save"])
def test_a_frozen_rank_that_wakes_is_told_and_does_no_harm(moment, tmp_path):
    scenario = Scenario(Layout(2), (Fault(0, 1, moment, "freeze", delay=2),), timeout=SHORT)
    outcomes = run_ranks(faults.survive, 2, scenario, tmp_path, functools.partial(wake, tmp_path))
    assert outcomes[0].evicted
    faults.check(outcomes)


@pytest.mark.slow
def test_the_same_loop_resumes_under_torchrun(tmp_path):
    outcomes = faults.run_under_torchrun(Scenario(Layout(2), (Fault(1, 2, "backward"),)), tmp_path)
    faults.check(outcomes)
    assert [outcome.steps for outcome in outcomes] == [[2, 3, 4]] * 2


@pytest.mark.cuda
def test_a_rank_is_lost_under_nccl(tmp_path):
    scenario = Scenario(Layout(2), (Fault(1, 3, "backward"),))
    outcome, _ = run_ranks(faults.survive, 2, scenario, tmp_path, backend="nccl", expendable=[1])
    assert outcome.audit.ok
    assert outcome.lost == [(1,)]
    assert outcome.losses[4] == pytest.approx(faults.losses_without_faults()[4], abs=1e-3)
