"""New processes take the place of lost ranks, and the run ends as one without faults does."""

import copy
import random
import threading

import pytest
import torch
import torch.distributed as dist

from pgkit import ConfigError, Layout, ProcessGroupCollection, hf
from pgkit.recovery.connecting import Connections, end_waiting_threads
from pgkit.recovery.rehearsal import publish_build, rehearse
from pgkit.recovery.replica import Replica
from pgkit.recovery.roster import Offer, Roster
from pgkit.recovery.settings import RunSettings
from pgkit.training import get_optimizer
from tests.hf import tiny
from tests.recovery.joins import OF_A_JOIN, OF_A_JOINER, STEPS, Life, Story, run_and_check
from tests.training.test_muon import MUON, with_muon

LAYOUTS = [Layout(3), Layout(4, tp=2), Layout(4, pp=2), Layout(4, tp=2, pp=2), Layout(4, ep=2)]


def drawn(seed):
    """A rank is lost, its first new process dies while joining, and so may a living rank."""
    chance = random.Random(seed)
    layout = chance.choice(LAYOUTS)
    lost, living = chance.sample(layout.ranks, 2)
    deaths = {lost: [chance.randrange(3), OF_A_JOINER[seed % len(OF_A_JOINER)]]}
    if chance.random() < 0.6:
        deaths[living] = [chance.choice(OF_A_JOIN)]
    build = {"distributed_optimizer": chance.random() < 0.5, "moe": layout.ep > 1}
    return Story.of(layout, deaths, build=build, steps_a_call=chance.choice([3, STEPS]))


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(len(OF_A_JOINER)))
def test_drawn_faults_during_a_join_change_nothing(seed, tmp_path):
    run_and_check(drawn(seed), tmp_path)


@pytest.mark.slow
@pytest.mark.simulated_gpu
@pytest.mark.parametrize("seed", [8, 10, 11])
def test_drawn_faults_during_a_join_change_nothing_under_nccl(seed, tmp_path):
    run_and_check(drawn(seed), tmp_path)


@pytest.mark.newest
def test_rank_0_is_replaced_twice_and_no_join_repeats_a_step(tmp_path):
    story = Story.of(Layout(2), {0: [1, 6]}, build={"distributed_optimizer": True})
    survivor = run_and_check(story, tmp_path)[1]
    lost, joined = ((0,), (), "checkpoint"), ((), (0,), "replicas")
    found = [(each.lost, each.joined, each.source) for each in survivor.recoveries]
    assert found == [((0,), (), "start"), joined, lost, joined]


@pytest.mark.slow
def test_a_replica_waits_for_all_its_new_processes(tmp_path):
    """Rank 1's loss leaves rank 0 idle, which dies unnoticed in the join. Both must then come."""
    story = Story.of(Layout(4, tp=2), {1: [1], 0: ["connect"]}, steps_a_call=3, makes_world=True)
    survivor = run_and_check(story, tmp_path)[2]
    assert [each.joined for each in survivor.recoveries if each.joined] == [(0, 1)]
    assert survivor.lost == [1]


@pytest.mark.slow
def test_a_process_that_cannot_join_is_told_why_and_harms_nobody(tmp_path):
    refused = [
        (Life(1, (1,), mistake="model"), "ConfigError", "num_layers is 4 here but 2 in the run"),
        (Life(1, (2,), mistake="optimizer"), "ConfigError", "adam_beta2 is 0.9 here but 0.999"),
        (Life(1, (3,), mistake="layout"), "LayoutError", "pp is 2 here but 1 in the run"),
        (Life(0, (4,), mistake="rank"), "RecoveryError", "Rank 0 is alive in the run"),
        (Life(1, (5,), mistake="bug"), "KeyError", "typo"),
        (Life(1, (6,), mistake="until"), "ConfigError", "until is 13 here but 14 in the run"),
        (Life(1, (7,), mistake="data"), "ConfigError", "Make the batch from the step alone"),
        (Life(1, (8,), mistake="logging"), "KeyError", "set at step 0"),
        (Life(1, mistake="twin"), "RecoveryError", "Rank 1 has another new process"),
        (Life(1, (0, 12), mistake="late"), "RecoveryError", "The run has ended"),
    ]
    lives = (Life(0), Life(1, dies_in=1), *(life for life, *_ in refused), Life(1, (9,), twin=10))
    story = Story(Layout(2), lives, {"distributed_optimizer": True, "overlap": True})
    survivor, _, *others, _ = run_and_check(story, tmp_path)
    for outcome, (_, kind, message) in zip(others, refused, strict=True):
        assert outcome.error.startswith(kind)
        assert message in outcome.error
    assert survivor.lost == [1, 1, 1]  # the last two had begun a step
    assert [each.source for each in survivor.recoveries] == ["start"] + ["replicas"] * 6


@pytest.mark.slow
def test_a_spare_that_stepped_in_is_replaced_too(tmp_path):
    lives = (Life(0), Life(1, dies_in=1), Life(2, dies_in=2), Life(2, (2,)))
    story = Story(Layout(2), lives, spares=(2,), ends_on=Layout(ranks=[0, 2]))
    assert run_and_check(story, tmp_path)[0].lost == [1, 2]


@with_muon
@pytest.mark.slow
@pytest.mark.newest
def test_layer_wise_muon_goes_back_to_the_checkpoint_and_is_dealt_out_again(tmp_path):
    build = {"distributed_optimizer": True, "optimizer": MUON | {"lr": 1e-3}}
    survivor = run_and_check(Story.of(Layout(2), {1: [6]}, build=build), tmp_path)[0]
    assert [each.source for each in survivor.recoveries] == ["checkpoint", "replicas"]


@pytest.mark.slow
@pytest.mark.ranks(2)
def test_a_build_that_reads_files_is_rehearsed_alone(tmp_path):
    def settings(folder, alpha=8):
        def build(groups):
            lora = {"r": 4, "lora_alpha": alpha, "target_modules": ["q_proj"]}
            model = hf.from_pretrained(tmp_path / folder, groups=groups, lora=lora)
            return model, get_optimizer(model, {"lr": 1e-3})

        return RunSettings(layout, build, *[None] * 8)

    layout, store = Layout(2, tp=2), dist.HashStore()
    if dist.get_rank() == 0:
        for family in ("llama", "qwen3"):
            tiny.reference(family).save_pretrained(tmp_path / family)
        tuned = copy.deepcopy(tiny.reference("llama"))
        tuned.model.norm.weight.data += 0.01
        tuned.save_pretrained(tmp_path / "tuned")
        getattr(tuned.config, "rope_parameters", vars(tuned.config))["rope_theta"] = 77.0
        tuned.save_pretrained(tmp_path / "stretched")
    dist.barrier()
    with ProcessGroupCollection.create(layout) as groups:
        publish_build(store, Replica(groups, settings("llama").build, 0))
    if dist.get_rank() == 1:
        rehearse(store, settings("llama"))
        for other, message in (
            (settings("qwen3"), "qk_layernorm is True here but False in the run"),
            (settings("stretched"), "rotary_base is 77"),
            (settings("llama", alpha=16), "lora_alpha is 16.0 here but 8.0 in the run"),
            (settings("tuned"), "frozen .*final_layernorm"),
        ):
            with pytest.raises(ConfigError, match=message):
                rehearse(store, other)


@pytest.mark.ranks(2)
def test_no_thread_still_waits_for_a_dead_joiner_at_exit():
    if dist.get_rank() == 0:
        store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
        offer = Offer("offer", {"new": 1}, {"0": 0, "new": 1}, Layout(2).to_dict(), [0, 1])
        before = set(threading.enumerate())
        Connections(Roster(store, 0, {"0": 0}), offer, None, torch.device("cpu"), 300).discard()
        store.wait(["offer/pgkit/request/0"])  # so the thread has its connection
        end_waiting_threads()
        assert set(threading.enumerate()) <= before
