"""A save deletes only what pgkit wrote, and only if the new checkpoint can stand in for it."""

import os

import pytest
import torch

from pgkit import Layout, ProcessGroupCollection
from pgkit.checkpoint import CheckpointError, load_checkpoint, save_checkpoint
from pgkit.checkpoint.storage import staging
from pgkit.checkpoint.storage.record import Record


def iterations(directory):
    return sorted(int(path.parent.name[5:]) for path in directory.glob("iter_*/pgkit.json"))


@pytest.mark.ranks(1)
def test_other_files_outlive_replacing_and_pruning(tmp_path):
    model, run = torch.nn.Linear(1, 1), tmp_path / "run"
    with ProcessGroupCollection.create(Layout(1)) as groups, groups.activate():
        first = save_checkpoint(run, 1, model).path
        (first / "export").mkdir()
        (first / "export" / "notes.txt").write_text("mine")
        (first / "link").symlink_to(tmp_path)
        save_checkpoint(run, 1, model)
        assert len(list(first.glob("*.distcp"))) == 1
        assert (first / "link").is_symlink()

        best, overwritten = (save_checkpoint(run, number, model).path for number in (2, 3))
        (run / "best").symlink_to(best.name)
        (overwritten / "__0_0.distcp").write_text("as Megatron names its files")
        (run / "iter_0000009").symlink_to(save_checkpoint(tmp_path / "other", 9, model).path)
        for number in (3, 9):
            with pytest.raises(CheckpointError, match="pgkit did not write it"):
                save_checkpoint(run, number, model)
        for number in (4, 5):
            save_checkpoint(run, number, model, keep=1)
        assert iterations(run) == [2, 3, 5, 9]
        assert sorted(os.listdir(first)) == ["export", "link"]
        save_checkpoint(run, 1, model, extra={"position": 8})
        assert (first / "export" / "notes.txt").read_text() == "mine"
        with pytest.raises(CheckpointError, match="holds data given as extra"):
            save_checkpoint(run, 1, model)
        save_checkpoint(run, 6, model, keep=1)
        assert 1 in iterations(run)


@pytest.mark.parametrize("crashes", [False, True])
def test_files_that_come_during_a_save_stay(tmp_path, crashes):
    saving, folder = staging.Staging(tmp_path, 1), tmp_path / "iter_0000001"
    folder.mkdir()
    (folder / "pgkit.txt").write_text("mine")
    saving.commit(Record(1, Layout(1), {}, [None], {}), keep=None)
    (staging.Staging(tmp_path, 2) if crashes else saving).close()
    assert (folder / "pgkit.txt").read_text() == "mine"
    saving.close()


@pytest.mark.ranks(1)
def test_the_last_checkpoint_that_can_be_resumed_stays(tmp_path):
    model = torch.nn.Sequential(torch.nn.Linear(1, 1), torch.nn.Linear(1, 1))
    optimizer = torch.optim.Adam(model.parameters())
    whole = (model, optimizer, torch.optim.lr_scheduler.StepLR(optimizer, 1))
    with ProcessGroupCollection.create(Layout(1)) as groups, groups.activate():
        for number, (state, left) in enumerate(
            [
                (whole, [0]),
                (whole, [1]),
                (whole[:1], [1, 2]),
                (whole[:2], [1, 3]),
                (whole, [4]),
                ((model[:1], torch.optim.Adam(model[0].parameters()), whole[2]), [4, 5]),
            ]
        ):
            save_checkpoint(tmp_path, number, *state, keep=1)
            assert iterations(tmp_path) == left
        with pytest.raises(CheckpointError, match="holds the optimizer's state and the sched"):
            save_checkpoint(tmp_path, 4, model)
        assert load_checkpoint(tmp_path, *whole, iteration=4).optimizer_restored

        next(save_checkpoint(tmp_path, 6, *whole).path.glob("*.distcp")).write_text("cut short")
        save_checkpoint(tmp_path, 7, model, keep=2)
        assert 4 in iterations(tmp_path)
