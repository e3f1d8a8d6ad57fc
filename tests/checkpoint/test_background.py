import contextlib
import os
import threading

import pytest
import torch
import torch.distributed as dist
from megatron.core.dist_checkpointing import ShardedTensor

from pgkit import Layout, ProcessGroupCollection
from pgkit.checkpoint import CheckpointError, NoCheckpointError, load_checkpoint, save_checkpoint
from pgkit.collections.collection import close_collection
from tests.checkpoint.helpers import assert_identical, full_state, holds, rows_of
from tests.models import OVERLAP, build, global_batch, train


@pytest.mark.newest
@pytest.mark.ranks(2)
def test_training_goes_on_during_a_save_that_holds_the_earlier_state(tmp_path):
    def step(number):
        return train(model, optimizer, groups, [number], lambda n: global_batch(n)[:2])

    with ProcessGroupCollection.create(Layout(2)) as groups:
        model, optimizer = build(groups, ddp=OVERLAP)
        step(0)
        extra = {"seen": [0]}
        handle = save_checkpoint(tmp_path, 1, model, optimizer, extra=extra, async_save=True)
        extra["seen"].append(1)
        went_on = step(1), full_state(model, optimizer, groups)
        assert handle.wait() == tmp_path / "iter_0000001"
        assert load_checkpoint(tmp_path, model, optimizer).extra == {"seen": [0]}
        assert_identical((step(1), full_state(model, optimizer, groups)), went_on)


@contextlib.contextmanager
def rank_0_alone_has_started(directory, groups):
    """Its save cannot end while rank 1 stays away."""
    save_checkpoint(directory, 1, rows_of(groups, 1), groups=groups)
    state = rows_of(groups, 2)
    if dist.get_rank():
        yield None
        return
    handle = save_checkpoint(directory, 2, state, async_save=True, groups=groups)
    state["table"].data.zero_()
    yield handle


@pytest.mark.ranks(2)
def test_it_returns_before_its_peers_come_and_close_waits_for_it(tmp_path):
    groups = ProcessGroupCollection.create(Layout(2))
    with groups, rank_0_alone_has_started(tmp_path, groups) as handle:
        if handle:
            with pytest.raises(TimeoutError):
                handle.wait(0.01)
        dist.all_reduce(torch.ones(1), group=groups.dp_cp)
        handle = handle or save_checkpoint(
            tmp_path, 2, rows_of(groups, 2), async_save=True, groups=groups
        )
    assert handle.done()
    assert "pgkit-checkpoint" not in [thread.name for thread in threading.enumerate()]
    with ProcessGroupCollection.create(Layout(2)) as groups:
        state = rows_of(groups, 0)
        load_checkpoint(tmp_path, state, groups=groups)
        assert holds(state, groups, 2)


@pytest.mark.ranks(2)
def test_aborting_does_not_wait_for_a_peer_that_never_comes(tmp_path):
    groups = ProcessGroupCollection.create(Layout(2), timeout=600)
    with rank_0_alone_has_started(tmp_path, groups) as handle:
        if handle:
            close_collection(groups, abort=True)
        dist.barrier()
        close_collection(groups, abort=True)
        if handle:
            with pytest.raises(CheckpointError, match="Rank 1 died"):
                handle.wait()
    assert not (tmp_path / "iter_0000002").exists()


@pytest.mark.ranks(2)
@pytest.mark.slow
def test_a_peer_that_hangs_is_named_at_the_timeout(tmp_path):
    groups = ProcessGroupCollection.create(Layout(2), timeout=5)
    with rank_0_alone_has_started(tmp_path, groups) as handle:
        if handle:
            with pytest.raises(CheckpointError, match="Rank 1 died or timed out"):
                handle.wait()
        dist.barrier()


@pytest.mark.ranks(3)
@pytest.mark.slow
def test_the_save_after_one_that_timed_out_works(tmp_path):
    rank = dist.get_rank()
    state = {"rows": ShardedTensor.from_rank_offsets("rows", torch.ones(1), (0, rank, 3))}
    with ProcessGroupCollection.create(Layout(3), timeout=5) as groups:
        with pytest.raises(NoCheckpointError):
            load_checkpoint(tmp_path, state, groups=groups)
        if rank == 2:
            dist.barrier()
        told = "Rank 2 died or timed out while" if rank == 0 else "Rank 0 .* was still waiting"
        with pytest.raises(CheckpointError, match=told):
            save_checkpoint(tmp_path, 1, state, groups=groups)
        if rank < 2:
            dist.barrier()
        dist.barrier()
        save_checkpoint(tmp_path, 2, state, groups=groups)
        assert load_checkpoint(tmp_path, state, groups=groups).iteration == 2


@pytest.mark.ranks(2)
def test_a_failure_reaches_wait_or_the_next_call_or_close(tmp_path):
    blocked = tmp_path / "a file"
    blocked.touch()
    groups = ProcessGroupCollection.create(Layout(2))
    state = rows_of(groups, 1)

    def fail_in_background():
        return save_checkpoint(blocked, 1, state, async_save=True, groups=groups)

    handle = fail_in_background()
    if dist.get_rank() == 0:  # the other rank has yet to hear of it, and must not leave this behind
        with pytest.raises(CheckpointError, match="a file"):
            handle.wait()
    with pytest.raises(CheckpointError, match=r"background save of .*a file"):
        save_checkpoint(tmp_path / "fine", 1, state, groups=groups)
    save_checkpoint(tmp_path / "fine", 1, state, groups=groups)
    fail_in_background()
    with pytest.raises(CheckpointError, match="a file"):
        groups.close()


@pytest.mark.ranks(2)
def test_saves_in_a_row_keep_their_order_and_a_load_waits(tmp_path):
    with ProcessGroupCollection.create(Layout(2)) as groups:
        for value in range(4):
            state = rows_of(groups, value)
            save_checkpoint(tmp_path, value, state, keep=2, async_save=True, groups=groups)
        state = rows_of(groups, 0)
        assert load_checkpoint(tmp_path, state, groups=groups).iteration == 3
        assert holds(state, groups, 3)
        assert len(os.listdir(tmp_path)) == 3
