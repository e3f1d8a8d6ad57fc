"""A load gives the newest save."""

import shutil
import time
import warnings

import pytest

from pgkit import Layout, ProcessGroupCollection
from pgkit.checkpoint import CheckpointError, load_checkpoint, save_checkpoint
from pgkit.checkpoint.storage.directory import TRACKER_FILE, locate
from pgkit.checkpoint.storage.listing import list_checkpoints
from pgkit.checkpoint.storage.record import Record
from pgkit.checkpoint.storage.staging import Staging
from tests.checkpoint.helpers import holds, rows_of


def save(directory, iteration, groups, **options):
    state = rows_of(groups, iteration)
    return save_checkpoint(directory, iteration, state, groups=groups, **options).path


def load(directory, groups, **options):
    state = rows_of(groups, 0)
    iteration = load_checkpoint(directory, state, groups=groups, **options).iteration
    assert holds(state, groups, iteration)
    return iteration


@pytest.mark.ranks(1)
def test_saves_into_a_checkpoints_own_folder(tmp_path):
    with ProcessGroupCollection.create(Layout(1)) as groups:
        first, copy = save(tmp_path / "old", 100, groups), tmp_path / "run"
        shutil.copytree(first, copy)
        assert load(copy, groups) == 100
        save(copy, 200, groups, keep=1)
        assert (load(copy, groups), load(copy, groups, iteration=100)) == (200, 100)
        listed = list_checkpoints(str(copy), iteration=None, verify=True)["checkpoints"]
        assert [(each["iteration"], each["latest"]) for each in listed] == [(100, 0), (200, 1)]

        (tmp_path / "link").symlink_to(first)
        for inside in (first, tmp_path / "link", first.with_name("iter_0000200")):
            with pytest.raises(CheckpointError, match=f"Save to {first.parent}, or"):
                save(inside, 200, groups)


@pytest.mark.ranks(1)
def test_a_run_that_went_back_needs_no_tracker_file(tmp_path):
    with ProcessGroupCollection.create(Layout(1)) as groups, warnings.catch_warnings():
        warnings.filterwarnings("error", "Loaded")
        for iteration in (10, 30, 20, 25, 30, 5, 40):
            save(tmp_path, iteration, groups, keep=2)
            assert load(tmp_path, groups) == iteration
            (tmp_path / TRACKER_FILE).unlink()
            assert load(tmp_path, groups) == iteration


@pytest.mark.ranks(1)
def test_a_tracker_file_that_names_an_earlier_save_is_obeyed_aloud(tmp_path):
    with ProcessGroupCollection.create(Layout(1)) as groups:
        shutil.copytree(save(tmp_path / "base", 1, groups), tmp_path / "release")
        assert load(tmp_path, groups) == 1
        for iteration in (10, 30, 20):
            save(tmp_path, iteration, groups)
        for named, loaded, later in [("10", 10, "20.*30"), ("30", 30, "20"), ("release", 1, "10")]:
            (tmp_path / TRACKER_FILE).write_text(named)
            with pytest.warns(UserWarning, match=f"though iterations {later}.* were saved after"):
                assert load(tmp_path, groups) == loaded
        save(tmp_path, 2, groups)
        assert load(tmp_path, groups) == 2


def test_a_slow_save_does_not_hide_the_one_that_overtook_it(tmp_path):
    saves = {iteration: Staging(tmp_path, iteration) for iteration in (1, 2)}
    for iteration in (2, 1):
        saves[iteration].commit(Record(iteration, Layout(1), {}, [None], {}), keep=1)
        saves[iteration].close()
    assert locate(tmp_path, None).name == "iter_0000002"


@pytest.mark.ranks(1)
def test_a_load_waits_for_a_background_save_under_another_name(tmp_path):
    create, commit = ProcessGroupCollection.create, Staging.commit
    with (
        create(Layout(1)) as one,
        create(Layout(1)) as other,
        pytest.MonkeyPatch.context() as patch,
    ):
        save(tmp_path / "run", 1, one)
        (tmp_path / "link").symlink_to(tmp_path / "run")
        patch.setattr(Staging, "commit", lambda *arguments: time.sleep(0.5) or commit(*arguments))
        save(tmp_path / "run", 2, one, async_save=True)
        assert load(tmp_path / "link", other) == 2
