"""Damage and misfits are named on every rank, before anything is changed."""

import dataclasses
import json
import os
import pickle
import shutil

import numpy as np
import pytest
import torch
import torch.distributed as dist
from megatron.core.dist_checkpointing import ShardedObject, ShardedTensor

from pgkit import ConfigError, Layout, ProcessGroupCollection
from pgkit.checkpoint import CheckpointError, NoCheckpointError, load_checkpoint, save_checkpoint
from tests.checkpoint.helpers import assert_identical, flip, holds, on_first_rank, rows_of
from tests.models import build, full_weights


def refused(directory, groups, naming, **options):
    state = rows_of(groups, 0)
    with pytest.raises(CheckpointError) as caught:
        load_checkpoint(directory, state, groups=groups, **options)
    assert not isinstance(caught.value, NoCheckpointError)
    assert naming in str(caught.value)
    assert holds(state, groups, 0)


@pytest.mark.newest
@pytest.mark.ranks(2)
def test_every_file_is_named_when_missing_truncated_or_flipped(tmp_path):
    with ProcessGroupCollection.create(Layout(2)) as groups:
        folder = save_checkpoint(tmp_path, 1, rows_of(groups, 1), extra=[1], groups=groups).path
        files = {path: path.read_bytes() for path in sorted(folder.iterdir())}
        assert len(files) == 6
        for path, data in files.items():
            harms = [path.unlink, lambda path=path, data=data: path.write_bytes(data[:-1])]
            for position in range(0, len(data), len(data) // 7):
                harms.append(lambda path=path, position=position: flip(path, position))
            for harm in harms:
                on_first_rank(harm)
                refused(tmp_path, groups, path.name)
                on_first_rank(lambda path=path, data=data: path.write_bytes(data))
        state = rows_of(groups, 0)
        load_checkpoint(tmp_path, state, groups=groups)
        assert holds(state, groups, 1)


@pytest.mark.ranks(2)
def test_only_an_empty_directory_means_start_afresh(tmp_path):
    with ProcessGroupCollection.create(Layout(2)) as groups:
        state = rows_of(groups, 1)
        for empty in (tmp_path, tmp_path / "absent"):
            with pytest.raises(NoCheckpointError, match="holds no checkpoint"):
                load_checkpoint(empty, state, groups=groups)
        for iteration in (1, 2):
            folder = save_checkpoint(tmp_path, iteration, state, groups=groups).path
        refused(tmp_path, groups, "iterations there are: 2, 1", iteration=7)
        refused(folder, groups, "holds iteration 2, not 1", iteration=1)
        assert load_checkpoint(folder, state, groups=groups).iteration == 2

        record = json.loads((folder / "pgkit.json").read_text()) | {"version": 2}
        on_first_rank(lambda: (folder / "pgkit.json").write_text(json.dumps(record)))
        refused(tmp_path, groups, "format version 2")
        tracker = tmp_path / "latest_checkpointed_iteration.txt"
        for lost in (tracker, folder / "pgkit.json", folder / "metadata.json"):  # a broken-off copy
            on_first_rank(lost.unlink)
        for directory in (tmp_path, folder):
            refused(directory, groups, "metadata.json is missing")
        save_checkpoint(tmp_path, 2, state, groups=groups)
        on_first_rank(lambda: shutil.rmtree(folder))
        refused(tmp_path, groups, "iter_0000002 is missing")
        on_first_rank(lambda: tracker.write_text("soon"))
        refused(tmp_path, groups, tracker.name)
        on_first_rank(tracker.unlink)
        assert load_checkpoint(tmp_path, state, groups=groups).iteration == 1


@pytest.mark.ranks(2)
def test_a_model_that_does_not_fit_is_refused_by_key_and_left_alone(tmp_path):
    with ProcessGroupCollection.create(Layout(2, pp=2)) as groups:
        model, _ = build(groups)
        saved = full_weights(model, groups)
        save_checkpoint(tmp_path, 1, model)
        for change, message in [
            ({"ffn_hidden_size": 64}, r"linear_fc1.weight .* has shape \(2, 96, 32\)"),
            ({"vocab": 128}, r"word_embeddings.weight .* has shape \(64, 32\)"),
            ({"positions": "learned_absolute"}, "Missing from it: embedding.position_embeddings"),
            ({"tied": True}, "Unexpected in it: output_layer.weight"),
        ]:
            other, _ = build(groups, seed=8, **change)
            before = full_weights(other, groups)
            with pytest.raises(CheckpointError, match=message):
                load_checkpoint(tmp_path, other)
            assert_identical(full_weights(other, groups), before)
        loaded = load_checkpoint(tmp_path, other, strict=False)
        assert (loaded.missing_keys, loaded.unexpected_keys) == ((), ("output_layer.weight",))
        del saved["output_layer.weight"]
        assert_identical(full_weights(other, groups), saved)


@dataclasses.dataclass
class Cursor:
    position: int


class MakesAFolder:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


@pytest.mark.newest
@pytest.mark.ranks(1)
def test_unpickling_goes_through_an_allow_list(tmp_path):
    with ProcessGroupCollection.create(Layout(1)) as groups:
        state = rows_of(groups, 1)
        plain = {"ids": {1, 2}, "raw": b"", "where": tmp_path, "mean": np.float64(2.5), 3: None}
        plain["file"] = np.str_("shard-0")
        save_checkpoint(tmp_path, 1, state, extra=plain | {"order": np.arange(3)}, groups=groups)
        extra = load_checkpoint(tmp_path, state, groups=groups).extra
        assert extra.pop("order").tolist() == [0, 1, 2]
        assert extra == plain

        folder = save_checkpoint(tmp_path, 2, state, extra=Cursor(5), groups=groups).path
        allowed_before = set(torch.serialization.get_safe_globals())
        assert load_checkpoint(tmp_path, state, allow=[Cursor], groups=groups).extra == Cursor(5)
        assert set(torch.serialization.get_safe_globals()) == allowed_before
        refused(tmp_path, groups, "test_damage.Cursor, which is not on the allow-list")

        (folder / "pgkit.json").unlink()  # as if Megatron wrote it, so with no checksum
        (folder / ".metadata").write_bytes(pickle.dumps(MakesAFolder(tmp_path / "made")))
        refused(tmp_path, groups, "mkdir is not on the allow-list")
        assert not (tmp_path / "made").exists()


@pytest.mark.ranks(2)
def test_bad_arguments_on_one_rank_are_refused_on_all(tmp_path):
    rank = dist.get_rank()
    with ProcessGroupCollection.create(Layout(2)) as groups:
        good = {"directory": tmp_path, "iteration": 1, "model": rows_of(groups, 1)}
        for bad, message in [
            ({"iteration": -1}, "iteration=-1"),
            ({"iteration": True}, "iteration=True"),
            ({"iteration": 2}, "iteration is 1 on rank 0 but 2 on rank 1"),
            ({"directory": tmp_path / "other"}, "directory is"),
            ({"directory": None}, "directory=None"),
            ({"keep": 0}, "keep=0"),
            ({"model": "gpt"}, "The model holds str"),
            ({"model": []}, "The model holds nothing"),
            ({"optimizer": "adam"}, "optimizer is a str"),
            ({"extra": {"hook": lambda: 0}}, r"extra\['hook'\] is a function"),
        ]:
            for async_save in (False, True):
                arguments = good | (bad if rank else {})
                with pytest.raises(ConfigError, match=message):
                    save_checkpoint(**arguments, async_save=async_save, groups=groups).wait()

        rows = torch.ones(2, 3)
        for state, message in [
            (ShardedTensor.from_rank_offsets("w", rows), "Two ranks claim the part of w"),
            (ShardedTensor.from_rank_offsets("w", rows, (0, rank, 3)), r"\(4, 0\) is in no part"),
            (ShardedObject("w", rank, (1,), (0,)), "Two ranks claim the part of w"),
            (rows * rank, r"Ranks disagree on .*'w'"),
        ]:
            with pytest.raises(CheckpointError, match=message):
                save_checkpoint(tmp_path, 1, {"w": state}, groups=groups)
        call = [save_checkpoint, load_checkpoint][rank]
        with pytest.raises(ConfigError, match="must make the same calls"):
            call(**good, groups=groups)
        assert not os.listdir(tmp_path)
