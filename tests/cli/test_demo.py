import re
import subprocess
import sys
from pathlib import Path

import pytest
from megatron.core import parallel_state as mpu

from pgkit import Layout
from pgkit.cli import main
from pgkit.demo import job
from pgkit.testing import run_ranks

README = Path(__file__).parents[2] / "README.md"


@pytest.mark.slow
def test_the_demo_runs_under_torchrun(tmp_path):
    launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone"]
    launcher += ["--local-addr", "127.0.0.1", "--nproc-per-node", "4"]
    done = subprocess.run(
        [*launcher, "-m", "pgkit", "demo", "--steps", "9"],
        capture_output=True,
        text=True,
        timeout=400,
        cwd=tmp_path,
    )
    assert done.returncode == 0, done.stderr
    assert "tp=2, pp=2, ep=2, expt_tp=1" in done.stdout
    assert "ok: steps 7 to 9 equal the uninterrupted run" in done.stdout
    assert "ok: without dropout" in done.stdout
    losses = [float(loss) for loss in re.findall(r"step +\d+  loss (\S+)", done.stdout)]
    assert losses[-1] < losses[0] - 1
    assert list(tmp_path.iterdir()) == []


@pytest.mark.newest
def test_flags_choose_the_layout_the_text_and_the_folder(tmp_path):
    flags = ["--cp", "2", "--steps", "3", "--text", str(README), "--checkpoint-dir", str(tmp_path)]
    assert main(["demo", *flags]) == 0
    assert (tmp_path / "latest_checkpointed_iteration.txt").read_text().strip() == "2"


def demo_that_forgets_the_random_streams():
    load = job.load_checkpoint

    def load_and_reseed(folder, model, *args, **kwargs):
        loaded = load(folder, model, *args, **kwargs)
        model[0].module.pg_collection.rng.seed(1234)
        return loaded

    job.load_checkpoint = load_and_reseed
    return job.run_job(Layout(), README.read_bytes(), 3, None), mpu.is_initialized()


def test_the_check_can_fail():
    assert run_ranks(demo_that_forgets_the_random_streams, 1) == [(1, False)]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--world-size", "6"], "World sizes 4 and 8 fit"),
        (["--tp", "0"], "tp=0"),
        (["--steps", "1"], "Give 2 or more"),
        (["--text", "absent.txt"], "No such file"),
        (["--text", "/dev/null"], "has 0 bytes"),
    ],
)
def test_bad_flags_get_one_line(flags, message, capsys):
    assert main(["demo", *flags]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line
