import json
import shutil

import pytest
import torch
from megatron.core.dist_checkpointing import ShardedTensor

from pgkit import Layout, ProcessGroupCollection
from pgkit.checkpoint import save_checkpoint
from pgkit.cli import main
from pgkit.testing import run_ranks
from tests.checkpoint.helpers import flip, rows_of

ODD_KEY = "[bold]odd\x1b[2J"


def save(directory):
    with ProcessGroupCollection.create(Layout(2)) as groups:
        odd = ShardedTensor.from_rank_offsets(ODD_KEY, torch.ones(2), replica_id=groups.dp.rank())
        for iteration in (10, 20):
            save_checkpoint(directory, iteration, rows_of(groups, 1) | {"odd": odd}, groups=groups)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    directory = tmp_path_factory.mktemp("saved")
    run_ranks(save, 2, directory)
    return directory


def test_it_lists_iterations_layout_keys_and_sizes(saved, capsys):
    assert main(["inspect", str(saved)]) == 0
    lines = [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]
    assert lines[2].startswith("10 iter_0000010 pgkit Layout(world_size=2)")
    assert lines[3].startswith("20 iter_0000020 (latest)")
    assert lines[-2:] == [
        r"[bold]odd\x1b[2J (2,) float32 8 bytes",
        "table (12, 5) float32 240 bytes",
    ]


def test_json_for_scripts(saved, capsys):
    assert main(["inspect", str(saved), "--json", "--verify", "--iteration", "10"]) == 0
    (found,) = json.loads(capsys.readouterr().out)["checkpoints"]
    assert (found["iteration"], found["latest"], found["verified"]) == (10, False, True)
    assert Layout.from_dict(found["layout"]) == Layout(2)
    assert {"key": "table", "shape": [12, 5], "dtype": "float32", "bytes": 240} in found["tensors"]


@pytest.mark.parametrize("pattern", ["__1_*", "common.pt", ".metadata", "pgkit.json"])
def test_verify_names_a_flipped_file_and_passes_the_others(saved, tmp_path, capsys, pattern):
    directory = shutil.copytree(saved, tmp_path / "run")
    (path,) = (directory / "iter_0000010").glob(pattern)
    flip(path, -9)
    assert main(["inspect", str(directory), "--verify"]) == 1
    output = capsys.readouterr()
    assert str(path) in output.err
    assert [line.split()[-1] for line in output.out.splitlines()[2:4]] == ["DAMAGED", "verified"]


def test_a_missing_file_shows_without_verify(saved, tmp_path, capsys):
    folder = shutil.copytree(saved / "iter_0000020", tmp_path / "best")
    (path,) = folder.glob("__0_*")
    path.unlink()
    assert main(["inspect", str(folder), "--json"]) == 1
    (problem,) = json.loads(capsys.readouterr().out)["problems"]
    assert problem.startswith(f"{path} is missing")


def test_an_empty_directory_is_an_error(tmp_path, capsys):
    assert main(["inspect", str(tmp_path)]) == 1
    assert "holds no checkpoint" in capsys.readouterr().err
