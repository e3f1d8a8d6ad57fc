"""A directory that several saves change at once."""

import os

from pgkit import Layout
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
