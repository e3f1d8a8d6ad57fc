"""Ranks really die, at every system call that changes the disk."""

import itertools
import os
import resource
import shutil
import signal
import sys
import threading

import pytest
import torch.distributed as dist

from pgkit import Layout, ProcessGroupCollection
from pgkit.checkpoint import CheckpointError, load_checkpoint, save_checkpoint
from pgkit.collections.collection import close_collection
from pgkit.testing import run_ranks
from tests.checkpoint.helpers import holds, on_first_rank, rows_of

TRACKER = "latest_checkpointed_iteration.txt"
DISK_CALLS = {"mkdir", "fsync", "rename", "replace", "rmdir"}
MEMBER_STAGES = {"send", "receive", "_pieces"}  # each message, and each item that is written
# Longer than run_ranks waits, so a survivor that sat out the timeout would fail the test.
TIMEOUT = 600


def die_before_call(number):
    calls = itertools.count()

    def watch(frame, event, function):
        is_disk_call = event == "c_call" and function.__module__ == "posix"
        is_disk_call = is_disk_call and function.__name__ in DISK_CALLS
        is_stage = event == "call" and frame.f_code.co_name in MEMBER_STAGES and dist.get_rank()
        if (is_disk_call or is_stage) and next(calls) == number:
            os.kill(os.getpid(), signal.SIGKILL)

    sys.setprofile(watch)
    threading.setprofile(watch)


def save_values(directory, values):
    with ProcessGroupCollection.create(Layout(dist.get_world_size())) as groups:
        for iteration, value in values.items():
            save_checkpoint(directory, iteration, rows_of(groups, value), groups=groups)


def save_while_one_dies(directory, iteration, victim, number, async_save=False):
    """The error, or "" if the save came through."""
    groups = ProcessGroupCollection.create(Layout(dist.get_world_size()), timeout=TIMEOUT)
    state = rows_of(groups, 9)
    # A rank that dies while the first save connects the members is missed only at the timeout.
    save_checkpoint(f"{directory}-first", 0, state, groups=groups)
    if dist.get_rank() == victim:
        die_before_call(number)
    try:
        options = {"keep": 1, "async_save": async_save, "groups": groups}
        save_checkpoint(directory, iteration, state, **options).wait()
    except CheckpointError as error:
        close_collection(groups, abort=True)
        return str(error)
    close_collection(groups, abort=True)
    return ""


def recover(directories):
    """What each directory's latest checkpoint is, as (iteration, value). Then save once more."""
    found = []
    with ProcessGroupCollection.create(Layout(1)) as groups:
        for directory in directories:
            state = rows_of(groups, 0)
            iteration = load_checkpoint(directory, state, groups=groups).iteration
            found += [(iteration, value) for value in (1, 2, 9) if holds(state, groups, value)]
            save_checkpoint(directory, 5, state, groups=groups)
            for name in set(os.listdir(directory)) - {TRACKER}:
                load_checkpoint(directory, state, iteration=int(name[5:]), groups=groups)
    return found


@pytest.fixture(scope="module")
def two_saved(tmp_path_factory):
    directory = tmp_path_factory.mktemp("saved")
    run_ranks(save_values, 2, directory, {1: 1, 2: 2})
    return directory


@pytest.mark.slow
@pytest.mark.parametrize("iteration", [3, 2], ids=["new", "replacing"])
def test_the_leader_dies_at_every_stage_and_nothing_is_lost(two_saved, tmp_path, iteration):
    directories = []
    for number in itertools.count():
        directories.append(shutil.copytree(two_saved, tmp_path / str(number)))
        arguments = (directories[-1], iteration, 0, number)
        _, survivor = run_ranks(save_while_one_dies, 2, *arguments, expendable=[0])
        if survivor == "":
            break
        assert "Rank 0 died" in survivor
    assert len(directories) > 12
    (found,) = run_ranks(recover, 1, directories)
    assert len(found) == len(directories)
    assert [state for state, _ in itertools.groupby(found)] == [(2, 2), (iteration, 9)]


@pytest.mark.slow
def test_a_member_dies_at_every_stage_and_nothing_is_lost(two_saved, tmp_path):
    directories, error = [], None
    while error != "":  # only the member that has reported its file as synced is not missed
        directories.append(shutil.copytree(two_saved, tmp_path / str(len(directories))))
        arguments = (directories[-1], 2, 1, len(directories) - 1)
        error, _ = run_ranks(save_while_one_dies, 2, *arguments, expendable=[1])
        assert error == "" or "Rank 1 died" in error
    assert len(directories) > 6
    (found,) = run_ranks(recover, 1, directories)
    assert found == [(2, 2)] * (len(directories) - 1) + [(2, 9)]


@pytest.mark.newest
@pytest.mark.parametrize("async_save", [False, True])
def test_another_rank_dies_and_every_survivor_names_it(two_saved, tmp_path, async_save):
    directory = shutil.copytree(two_saved, tmp_path / "run")
    errors = run_ranks(save_while_one_dies, 4, directory, 2, 2, 2, async_save, expendable=[2])
    assert all("Rank 2 died" in errors[rank] for rank in (0, 1, 3))
    assert sorted(os.listdir(directory)) == ["iter_0000001", "iter_0000002", TRACKER]
    assert run_ranks(recover, 1, [directory]) == [[(2, 2)]]


@pytest.mark.ranks(1)
def test_every_byte_is_synced_before_the_checkpoint_is_visible(tmp_path):
    synced, fsync = {}, os.fsync

    def note_size(descriptor):
        if not (tmp_path / "iter_0000001").exists():
            synced[os.fstat(descriptor).st_ino] = os.fstat(descriptor).st_size
        fsync(descriptor)

    os.fsync = note_size  # this process ends with the test
    with ProcessGroupCollection.create(Layout(1)) as groups:
        folder = save_checkpoint(tmp_path, 1, rows_of(groups, 1), groups=groups).path
    for path in (folder, *folder.iterdir(), tmp_path / TRACKER):
        assert synced.get(path.stat().st_ino) == path.stat().st_size, path.name


@pytest.mark.ranks(2)
@pytest.mark.parametrize(("full_on", "room"), [(1, 500), (0, 500), (0, 0)])
def test_a_full_disk_fails_everyone_and_loses_nothing(tmp_path, full_on, room):
    with ProcessGroupCollection.create(Layout(2)) as groups:
        save_checkpoint(tmp_path, 1, rows_of(groups, 1), groups=groups)
        limits = resource.getrlimit(resource.RLIMIT_FSIZE)
        if dist.get_rank() == full_on:
            resource.setrlimit(resource.RLIMIT_FSIZE, (room, limits[1]))
        with pytest.raises(CheckpointError, match=rf"__{full_on}_\w+\.distcp: File too large"):
            save_checkpoint(tmp_path, 1, rows_of(groups, 2), keep=1, groups=groups)
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        state = rows_of(groups, 0)
        load_checkpoint(tmp_path, state, groups=groups)
        assert holds(state, groups, 1)
        assert sorted(os.listdir(tmp_path)) == ["iter_0000001", TRACKER]


@pytest.mark.ranks(2)
def test_keep_prunes_only_earlier_folders_that_pgkit_wrote(tmp_path):
    def add_strangers():
        (tmp_path / "iter_0000000").mkdir()
        (tmp_path / "iter_0000000" / "notes.txt").write_text("mine")
        shutil.copytree(tmp_path / "iter_0000003", tmp_path / "iter_0000003_best")
        shutil.copytree(tmp_path / "iter_0000003", tmp_path / "iter_0000001")
        (tmp_path / "iter_0000001" / "pgkit.json").unlink()
        (tmp_path / "iter_0000002").symlink_to(tmp_path / "iter_0000003_best")

    with ProcessGroupCollection.create(Layout(2)) as groups:
        state = rows_of(groups, 1)
        for iteration in (3, 4, 9):
            save_checkpoint(tmp_path, iteration, state, groups=groups)
        on_first_rank(add_strangers)
        save_checkpoint(tmp_path, 5, state, keep=2, groups=groups)
        kept = ["0", "1", "2", "3_best", "4", "5", "9"]
        assert sorted(os.listdir(tmp_path)) == [*(f"iter_000000{n}" for n in kept), TRACKER]
        assert load_checkpoint(tmp_path, state, groups=groups).iteration == 5
        with pytest.raises(CheckpointError, match="iter_0000002 exists, and pgkit did not"):
            save_checkpoint(tmp_path, 2, state, groups=groups)
        save_checkpoint(tmp_path, 0, state, groups=groups)
        assert (tmp_path / "iter_0000000" / "notes.txt").read_text() == "mine"
