"""What is learnt from a model's `load_weights`, and the launcher's refusal. Neither needs vLLM."""

import os
import subprocess
from pathlib import Path

import pytest
import torch

from pgkit import ConfigError
from pgkit.integrations.vllm.slices import TracedLoad

WHOLE = torch.arange(48.0).view(2, 4, 6)


def model_loading_by(load):
    model = torch.nn.Linear(4, 6, bias=False).requires_grad_(False)
    model.weight.fill_(-1)
    model.load_weights = lambda weights: load(model.weight, dict(weights)["whole"])
    return model


def in_pieces(own, whole):
    own[:3].copy_(whole[1, :, 2:5].T.contiguous().half())
    own[3:5, 1:].copy_(whole[:, 3, 3:])
    own[5].fill_(0)


def as_mamba_does(own, whole):
    own.copy_(whole[0].T)
    own.data.copy_(-own.float().exp())


@pytest.mark.parametrize("load", [in_pieces, as_mamba_does])
def test_the_slices_put_each_value_where_loading_would(load):
    model, expected = model_loading_by(load), model_loading_by(load)
    expected.load_weights({"whole": WHOLE})
    loading = TracedLoad(model, {"whole": WHOLE.shape})
    assert (model.weight == -1).all()
    for view, offsets in loading.slices["whole"]:
        view.copy_(
            WHOLE[tuple(slice(at, at + n) for at, n in zip(offsets, view.shape, strict=True))]
        )
    for view in loading.zeroed:
        view.zero_()
    loading.convert()
    assert model.weight.equal(expected.weight)


@pytest.mark.parametrize(
    "load",
    [
        lambda own, whole: own.copy_(whole[0].T.exp()),
        lambda own, whole: own.copy_(whole[0].T).neg_(),
        lambda own, whole: own.copy_(whole[0].mul_(2).T),
        lambda own, whole: own.copy_(whole[0].view(6, 4)),
        lambda own, whole: own[:3].copy_(whole[0, :, ::2].T),
        lambda own, whole: own[0].copy_(whole.flatten()[4:8]),
        lambda own, whole: own.copy_(whole[0, 0, :4]),
        lambda own, whole: (own[0].copy_(whole[0, :, 0]), own.copy_(own.exp())),
        lambda own, whole: own.copy_(whole[0].T).copy_(own.exp().add_(1)),
        lambda own, whole: own.copy_(whole[0].T).copy_(own.exp()[0]),
        lambda own, whole: own.copy_(whole[0].T).copy_(own.exp()).copy_(whole[1].T),
    ],
    ids=[
        *("before", "after", "in place", "reshaped", "strided", "across rows", "broadcast"),
        *("converted beyond", "converted further", "converted and spread", "filled again"),
    ],
)
def test_a_loader_that_does_more_than_slice_is_refused(load):
    model = model_loading_by(load)
    with pytest.raises(ConfigError, match=r"vLLM (computes with|rearranges) .*reload_weights"):
        TracedLoad(model, {"whole": WHOLE.shape})
    assert (model.weight == -1).all()


def test_the_launcher_starts_nothing_without_a_network_namespace(tmp_path):
    (tmp_path / "unshare").write_text("#!/bin/sh\necho not permitted >&2; exit 1\n")
    (tmp_path / "unshare").chmod(0o755)
    launch = Path(__file__).parents[2] / "examples/verl_on_cpu/launch"
    done = subprocess.run(
        [launch, "touch", tmp_path / "started"],
        env={"PATH": f"{tmp_path}:{os.environ['PATH']}"},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 1
    assert "network namespace could not be made: not permitted" in done.stderr
    assert not (tmp_path / "started").exists()
