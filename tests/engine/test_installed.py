"""pgkit beside Transformer Engine and Apex. stand_ins.py says what stands in for them."""

import json
import os
import subprocess
import sys

import pytest

from pgkit.testing import run_ranks
from tests.engine import on_ranks, stand_ins

pytestmark = pytest.mark.newest


def launch(folder, packages, *names):
    """What `on_ranks`' functions return in a fresh process in which `packages` are installed."""
    stand_ins.write(folder, packages)
    done = subprocess.run(
        [sys.executable, "-m", "tests.engine.launch", folder, *names],
        env=os.environ | {"PYTHONPATH": os.pathsep.join([str(folder), *sys.path])},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    return json.loads((folder / "found.json").read_text())


@pytest.fixture(scope="module")
def with_both(tmp_path_factory):
    names = ("training", "rebindings_needed")
    return launch(tmp_path_factory.mktemp("both"), stand_ins.ENGINE + stand_ins.APEX, *names)


@pytest.fixture(scope="module")
def with_apex(tmp_path_factory):
    names = ("training", "final_norm_on_a_gpu")
    return launch(tmp_path_factory.mktemp("apex"), stand_ins.APEX, *names)


@pytest.fixture(scope="module")
def with_neither(tmp_path_factory):
    folder = tmp_path_factory.mktemp("neither")
    return json.loads(json.dumps(run_ranks(on_ranks.training, 2, folder, backend="gloo")[0]))


@pytest.mark.slow
def test_a_cpu_collection_trains_as_if_neither_were_installed(with_both, with_neither):
    assert with_both["training"] == with_neither
    assert (with_neither["norms"], set(with_neither["steps"])) == (["LayerNorm"], {4})
    assert all(norm > 0.1 for _, norm in with_neither["MoE"]), "nothing was clipped"


@pytest.mark.slow
def test_so_it_does_beside_apex_alone(with_apex, with_neither):
    assert with_apex["training"] == with_neither


@pytest.mark.slow
def test_beside_apex_an_rms_model_ends_in_torchs_norm_on_a_gpu_too(with_apex):
    assert with_apex["final_norm_on_a_gpu"] == "RMSNorm"


@pytest.mark.slow
def test_megatron_still_needs_each_rebinding(with_both):
    assert with_both["rebindings_needed"] == [
        *("torch_optimizers", "torch_multi_tensor_calls", "torch_norms", "torch_matmuls"),
        "no_engine_helpers",
    ]
