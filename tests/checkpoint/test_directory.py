"""A directory that several saves change at once."""

import os

import pytest

from pgkit import Layout
from pgkit.checkpoint import _directory
from pgkit.checkpoint._directory import TRACKER_FILE, Staging
from pgkit.checkpoint._record import Record


def test_of_overlapping_saves_of_one_iteration_the_last_stays(tmp_path):
    saves = [Staging(tmp_path, 1) for _ in range(3)]
    for seed, save in enumerate(saves):
        save.commit(Record(1, Layout(1), {"seed": seed}, [None], {}), keep=1)
    for save in saves:
        save.close()
    assert sorted(os.listdir(tmp_path)) == ["iter_0000001", TRACKER_FILE]
    assert Record.read(tmp_path / "iter_0000001").rng == {"seed": 2}


def test_a_lock_that_a_frozen_save_holds_is_named_and_nothing_is_lost(tmp_path, monkeypatch):
    monkeypatch.setattr(_directory, "_LOCK_SECONDS", 0.05)
    record = Record(1, Layout(1), {"seed": 0}, [None], {})
    waiting = Staging(tmp_path, 1)
    with _directory._exclusive(tmp_path):
        with pytest.raises(TimeoutError, match=r"held the lock on .* may be frozen"):
            waiting.commit(record, keep=None)
        waiting.close()
    again = Staging(tmp_path, 1)
    again.commit(record, keep=None)
    again.close()
    assert sorted(os.listdir(tmp_path)) == ["iter_0000001", TRACKER_FILE]
