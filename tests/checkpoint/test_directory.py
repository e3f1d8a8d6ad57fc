"""A directory that several saves change at once."""

import itertools
import os

import pytest

from pgkit import Layout
from pgkit.checkpoint import CheckpointError
from pgkit.checkpoint.storage import directory, staging
from pgkit.checkpoint.storage.directory import TRACKER_FILE
from pgkit.checkpoint.storage.record import Record
from pgkit.checkpoint.storage.staging import Staging


def test_of_overlapping_saves_of_one_iteration_the_last_stays(tmp_path):
    saves = [Staging(tmp_path, 1) for _ in range(3)]
    for seed, save in enumerate(saves):
        save.commit(Record(1, Layout(1), {"seed": seed}, [None], {}), keep=1)
    for save in saves:
        save.close()
    assert sorted(os.listdir(tmp_path)) == ["iter_0000001", TRACKER_FILE]
    assert Record.read(tmp_path / "iter_0000001").rng == {"seed": 2}


def test_a_lock_that_a_frozen_save_holds_is_named_and_nothing_is_lost(tmp_path, monkeypatch):
    monkeypatch.setattr(staging, "_LOCK_SECONDS", 0.05)
    record = Record(1, Layout(1), {"seed": 0}, [None], {})
    waiting = Staging(tmp_path, 1)
    with staging.locked(tmp_path):
        with pytest.raises(TimeoutError, match=r"held the lock on .* may be frozen"):
            waiting.commit(record, keep=None)
        waiting.close()
    again = Staging(tmp_path, 1)
    again.commit(record, keep=None)
    again.close()
    assert sorted(os.listdir(tmp_path)) == ["iter_0000001", TRACKER_FILE]


@pytest.mark.parametrize("listings_before", [0, 1])
def test_a_commit_while_the_latest_is_looked_up_is_no_damage(
    tmp_path, monkeypatch, listings_before
):
    def save(iteration):
        saving = Staging(tmp_path, iteration)
        saving.commit(Record(iteration, Layout(1), {"seed": 0}, [None], {}), keep=1)
        saving.close()

    listings, list_them = itertools.count(), directory.checkpoints_in

    def list_then_commit(path):
        found = list_them(path)
        if next(listings) == listings_before:
            save(2)
        return found

    save(1)
    monkeypatch.setattr(directory, "checkpoints_in", list_then_commit)
    assert directory.locate(tmp_path, None).name == "iter_0000002"


@pytest.mark.parametrize(
    ("file", "said"),
    [("mp_rank_00/model_optim_rng.pt", "'torch' format"), (".metadata", "'fsdp_dtensor'")],
)
def test_another_format_is_named_and_not_taken_for_none(tmp_path, file, said):
    folder = tmp_path / "run" / "iter_0000003"
    (folder / file).parent.mkdir(parents=True)
    (folder / file).touch()
    (folder.parent / "latest_checkpointed_iteration.txt").write_text("3")
    for given in (folder, folder.parent):
        with pytest.raises(CheckpointError, match=said):
            directory.locate(given, None)
    with pytest.raises(CheckpointError, match=r"holds no checkpoint. There are some in .*run"):
        directory.locate(tmp_path, None)
