"""`version_1/` was written by pgkit 0.1, with `write` below. Every later release must read it."""

import io
import re
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed as dist
from megatron.core.dist_checkpointing import ShardedTensor

from pgkit import Layout, ProcessGroupCollection
from pgkit.checkpoint import load_checkpoint, save_checkpoint
from pgkit.checkpoint.storage.pickles import decode, encode
from pgkit.testing import run_ranks
from tests.checkpoint.helpers import whole

FIXTURE = Path(__file__).parent / "version_1"


def make(value):
    rank, size = dist.get_rank(), dist.get_world_size()
    rows = torch.nn.Parameter(whole(value).chunk(size)[rank].clone())
    optimizer = torch.optim.Adam([rows], lr=0.5 * value, betas=(0.5, 0.75))
    state = {"table": ShardedTensor.from_rank_offsets("table", rows, (0, rank, size))}
    return rows, (state, optimizer, torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5))


def write(directory):
    with ProcessGroupCollection.create(Layout(2)) as groups:
        groups.rng.seed(11)
        rows, (state, optimizer, scheduler) = make(1)
        rows.grad = rows.detach().clone()
        optimizer.step()
        scheduler.step()
        save_checkpoint(directory, 7, state, optimizer, scheduler, extra={"n": 3}, groups=groups)


def read():
    with ProcessGroupCollection.create(Layout(dist.get_world_size())) as groups:
        rows, (state, optimizer, scheduler) = make(0)
        loaded = load_checkpoint(
            FIXTURE, state, optimizer, scheduler, hyperparameters="saved", groups=groups
        )
        assert (loaded.iteration, loaded.extra, groups.rng.initial_seed) == (7, {"n": 3}, 11)
    start, moments = make(1)[0].detach(), optimizer.state[rows]
    assert rows.equal(start - 0.5)
    assert moments["exp_avg"].equal(start / 2)
    assert moments["exp_avg_sq"].equal(start**2 / 4)
    assert (moments["step"], optimizer.param_groups[0]["lr"], scheduler.last_epoch) == (1, 0.25, 1)
    return loaded.rng_restored


@pytest.mark.newest
@pytest.mark.parametrize("world_size", [2, 3])
def test_it_still_loads(world_size):
    assert run_ranks(read, world_size) == [world_size == 2] * world_size


@pytest.mark.newest
@pytest.mark.parametrize(
    ("numpy", "pathlib"), [(b"numpy.core", b"pathlib"), (b"numpy._core", b"pathlib._local")]
)
def test_values_load_whichever_numpy_and_python_wrote_them(numpy, pathlib):
    """Every checkpoint has an array, in NumPy's random state."""
    written, renamed = encode([np.arange(2), np.float64(3), Path("a")]), io.BytesIO()
    with zipfile.ZipFile(io.BytesIO(written)) as old, zipfile.ZipFile(renamed, "w") as new:
        for name in old.namelist():
            data = re.sub(rb"numpy\._?core", numpy, old.read(name))
            new.writestr(name, re.sub(rb"pathlib(\._local)?", pathlib, data))
    array, scalar, path = decode(renamed.getvalue(), "extra")
    assert (array.tolist(), scalar, path) == ([0, 1], 3, Path("a"))
