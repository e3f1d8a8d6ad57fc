"""Values that are pickled."""

import collections
import dataclasses
import os
import types

import numpy as np
import pytest
import torch
import torch.distributed as dist

from pgkit import ConfigError, Layout, ProcessGroupCollection
from pgkit.checkpoint import CheckpointError, load_checkpoint, save_checkpoint
from tests.checkpoint.helpers import rows_of


@pytest.mark.newest
@pytest.mark.ranks(1)
def test_what_could_never_be_loaded_is_refused_when_it_is_saved(tmp_path):
    window = {"losses": collections.deque([1.0, 2.0], 5)}
    with ProcessGroupCollection.create(Layout(1)) as groups:
        good = {"model": rows_of(groups, 1), "groups": groups}
        for bad, name in [
            ({"extra": window}, "extra"),
            ({"metadata": window}, "metadata"),
            ({"model": {"recent": window}}, "recent"),
            (
                {"opt_param_scheduler": types.SimpleNamespace(state_dict=lambda: window)},
                "scheduler",
            ),
        ]:
            with pytest.raises(ConfigError, match=rf"{name}.* never loaded.* collections\.deque"):
                save_checkpoint(tmp_path, 1, **good | bad)
    assert not os.listdir(tmp_path)


@pytest.mark.ranks(2)
def test_an_unsharded_container_that_differs_by_rank_is_refused(tmp_path):
    rank = dist.get_rank()
    with ProcessGroupCollection.create(Layout(2)) as groups:
        for own in (rank, torch.tensor([rank]), np.array([rank]), {rank}):
            with pytest.raises(CheckpointError, match=r"Ranks disagree on .*'loader'"):
                save_checkpoint(tmp_path, 1, {"loader": {"position": [own]}}, groups=groups)
        pairs = [("a", torch.ones(2)), ("b", {"x", "y", None}), ("c", torch.ones(0))]
        save_checkpoint(tmp_path, 1, {"loader": dict(pairs[:: -1 if rank else 1])}, groups=groups)


@dataclasses.dataclass
class Statistics:
    mean: torch.Tensor


@pytest.mark.newest
@pytest.mark.ranks(2)
def test_tensors_in_objects_and_settings_never_go_through_plain_pickle(tmp_path):
    def run(rate):
        torch.manual_seed(0)
        model = torch.nn.Linear(2, 2)
        return model, torch.optim.AdamW(model.parameters(), lr=torch.tensor(rate))

    extra = [Statistics(torch.arange(4.0)[1:]), torch.nn.Parameter(torch.ones(2))]
    with ProcessGroupCollection.create(Layout(2)) as groups, pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch.storage, "_load_from_bytes", None)
        save_checkpoint(tmp_path, 1, *run(0.25), extra=extra, groups=groups)
        model, optimizer = run(0.5)
        loaded = load_checkpoint(
            tmp_path, model, optimizer, allow=[Statistics], hyperparameters="saved", groups=groups
        )
    assert (loaded.extra[0].mean.tolist(), loaded.extra[1].tolist()) == ([1, 2, 3], [1, 1])
    assert optimizer.param_groups[0]["lr"].equal(torch.tensor(0.25))
