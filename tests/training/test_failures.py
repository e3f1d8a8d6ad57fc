"""An error or a death inside Megatron's schedule or optimizer reaches every member."""

import os
import signal
import sys
import time
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from pgkit import GroupError, Layout, ProcessGroupCollection
from pgkit.checkpoint import load_checkpoint, save_checkpoint
from pgkit.collections import failures
from pgkit.collections.collective import Collective
from pgkit.testing import run_ranks
from pgkit.training import compute_log_probs, train_step, unwrap_model
from tests.models import MOE, OVERLAP, build, global_batch

pytestmark = pytest.mark.newest
BATCH = global_batch(0, ((1, 8),) * 2)
LONG = 600  # a collection's timeout, far beyond that of the test


def out_of_memory(*_):
    raise torch.OutOfMemoryError("no room")


def started(layout, **fields):
    groups = ProcessGroupCollection.create(layout, timeout=LONG)
    model, optimizer = build(groups, num_layers=2, **fields)
    train_step(model, optimizer, BATCH)
    return groups, model, optimizer


def last_layer(model):
    return unwrap_model(model)[0].decoder.layers[-1]


def told(culprit, call):
    if dist.get_rank() == culprit:
        return pytest.raises(torch.OutOfMemoryError, match="no room")
    return pytest.raises(GroupError, match=f"Rank {culprit} failed to run {call}.*no room")


@pytest.mark.ranks(4, timeout=200)
def test_the_others_quote_the_error_and_the_run_can_be_saved(tmp_path):
    expected = train_step(*started(Layout(tp=2, pp=2, ep=2, expt_tp=1), **MOE)[1:], BATCH)
    groups, model, optimizer = started(Layout(tp=2, pp=2, ep=2, expt_tp=1), **MOE)
    if dist.get_rank() == 2:
        last_layer(model).mlp.router.weight.register_hook(out_of_memory)  # in the backward pass
    with told(2, "train_step"):
        train_step(model, optimizer, BATCH)
    with pytest.raises(GroupError, match=r"aborted earlier\. Rank 2 failed"):
        compute_log_probs(model, BATCH)
    save_checkpoint(tmp_path, 1, model, optimizer)
    groups.close()

    groups, model, optimizer = started(groups.layout, **MOE)
    train_step(model, optimizer, BATCH)
    load_checkpoint(tmp_path, model, optimizer)
    assert train_step(model, optimizer, BATCH) == expected


@pytest.mark.ranks(2, timeout=100)
def test_a_replica_that_has_finished_its_log_probabilities_quotes_the_error_too():
    groups, model, _ = started(Layout(2))
    if dist.get_rank() == 1:
        last_layer(model).register_forward_hook(out_of_memory)
    with told(1, "compute_log_probs"):
        compute_log_probs(model, BATCH)
    groups.close()


@pytest.mark.ranks(2, timeout=200)
def test_after_an_error_in_the_optimizer_nothing_is_saved(tmp_path):
    groups, model, optimizer = started(Layout(tp=2))
    if dist.get_rank() == 1:
        optimizer.chained_optimizers[0].optimizer.register_step_pre_hook(out_of_memory)
    with told(1, "train_step"):
        train_step(model, optimizer, BATCH)
    with pytest.raises(GroupError, match="weights may be of different steps"):
        save_checkpoint(tmp_path, 1, model, optimizer)
    groups.close()


@pytest.mark.ranks(2, timeout=200)
def test_an_error_that_all_meet_leaves_the_collection_usable():
    groups, model, optimizer = started(Layout(2), ddp=OVERLAP)
    embedding = unwrap_model(model)[0].embedding.word_embeddings.weight
    for register in (last_layer(model).register_forward_hook, embedding.register_hook):
        with register(out_of_memory), pytest.raises(torch.OutOfMemoryError):
            train_step(model, optimizer, BATCH[:1])
        assert not train_step(model, optimizer, BATCH).skipped
    groups.close()


@pytest.mark.ranks(2, timeout=200)
def test_on_nccl_a_rank_looks_for_the_error_by_itself():
    """As on NCCL, the failing rank's abort does not reach its peer."""
    _, model, _ = started(Layout(pp=2))
    failures.is_nccl = lambda _: True
    if dist.get_rank() == 0:
        failures.abort_groups = lambda _: None
        last_layer(model).register_forward_hook(out_of_memory)
    with told(0, "compute_log_probs"):
        compute_log_probs(model, BATCH)
    dist.barrier()


@pytest.mark.ranks(2, timeout=200)
def test_an_exit_is_told_too_and_weights_that_lag_are_not_saved(tmp_path):
    _, model, optimizer = started(Layout(2), ddp=OVERLAP)
    if dist.get_rank() == 1:
        last_layer(model).register_forward_hook(lambda *_: sys.exit(3))
    with pytest.raises((SystemExit, GroupError), match="3"):
        train_step(model, optimizer, BATCH)
    with pytest.raises(GroupError, match=r"SystemExit.*weights may be of different steps"):
        save_checkpoint(tmp_path, 1, model, optimizer)


def die(*_):
    os.kill(os.getpid(), signal.SIGKILL)


def die_in_a_step():
    _, model, optimizer = started(Layout(4, pp=2))
    if dist.get_rank() == 2:
        last_layer(model).register_forward_hook(die)
    with pytest.raises(GroupError, match="Rank 2 died or timed out while all were to run train_st"):
        train_step(model, optimizer, BATCH)


def test_a_rank_that_dies_in_mid_step_is_named():
    run_ranks(die_in_a_step, 4, expendable=[2], timeout=200)


def die_between_report_and_vote():
    collective = Collective.of(ProcessGroupCollection.create(Layout(2), timeout=LONG))
    collective.maxima("connect", tuple)
    if dist.get_rank() == 1:
        with mock.patch.object(dist, "all_reduce", return_value=None):
            collective.begin("open", tuple)
        time.sleep(0.2)
        die()
    collective.begin("open", tuple)
    with pytest.raises(GroupError, match="Rank 1 died or timed out while all were to go on"):
        collective.step("go on", tuple)


def test_so_is_one_that_dies_with_its_vote_under_way():
    run_ranks(die_between_report_and_vote, 2, expendable=[1], timeout=200)
