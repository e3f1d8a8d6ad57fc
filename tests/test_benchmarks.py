"""The runner and its table. No figure is judged here."""

import subprocess
import sys
from pathlib import Path

import pytest

from benchmarks.table import Row


def run(*names, module="benchmarks"):
    command, root = [sys.executable, "-m", module, *names], Path(__file__).parents[1]
    return subprocess.run(command, cwd=root, capture_output=True, text=True, timeout=300)


def test_a_verdict_follows_the_ratio_to_the_peer():
    verdicts = [Row("save", "s", 2, "stock", 4, goal).verdict for goal in (2, 2.1, None)]
    assert verdicts == ["met", "MISSED", ""]


@pytest.mark.slow
def test_a_benchmark_runs_and_prints_its_rows():
    done = run("calls")
    assert done.returncode == 0, done.stderr
    assert "Megatron's get_pg_size" in done.stdout


def test_an_unknown_name_is_refused_with_the_choices():
    done = run("chekpoint")
    assert done.returncode == 2
    assert "Choose from calls, checkpoint, create" in done.stderr


@pytest.mark.slow
def test_the_gpu_benchmark_runs_small():
    done = run("--small", module="benchmarks.gpu")
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("tokens a second") == 4
    assert "background save" in done.stdout
