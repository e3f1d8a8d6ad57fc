"""The runner and its table. No figure is judged here."""

import ast
import importlib
import inspect
import pkgutil
import subprocess
import sys
from pathlib import Path

import pytest

import benchmarks
from benchmarks import sharing
from benchmarks.table import Row


def run(*names, module="benchmarks"):
    command, root = [sys.executable, "-m", module, *names], Path(__file__).parents[1]
    return subprocess.run(command, cwd=root, capture_output=True, text=True, timeout=300)


def test_the_ratio_is_above_one_when_pgkit_is_ahead():
    assert Row("save", "s", 2, "stock", 4).ratio == 2


def imported(node, module):
    """What a name such as `training.pack` stands for, if it is pgkit's or a benchmark's."""
    if isinstance(node, ast.Name):
        found = vars(module).get(node.id)
    elif isinstance(node, ast.Attribute) and (owner := imported(node.value, module)):
        found = getattr(owner, node.attr)
    else:
        return None
    home = found.__name__ if inspect.ismodule(found) else getattr(found, "__module__", "")
    return found if home.startswith(("pgkit", "benchmarks")) else None


@pytest.mark.parametrize("name", [each.name for each in pkgutil.iter_modules(benchmarks.__path__)])
def test_a_benchmark_uses_only_names_and_arguments_that_exist(name):
    module = importlib.import_module(f"benchmarks.{name}")
    for call in ast.walk(ast.parse(inspect.getsource(module))):
        if isinstance(call, ast.Call) and (function := imported(call.func, module)):
            plain = [each for each in call.args if not isinstance(each, ast.Starred)]
            named = {each.arg: each for each in call.keywords if each.arg}
            signature = inspect.signature(function)
            is_whole = len(plain) + len(named) == len(call.args) + len(call.keywords)
            (signature.bind if is_whole else signature.bind_partial)(*plain, **named)


@pytest.mark.slow
def test_a_benchmark_runs_and_prints_its_rows():
    done = run("calls")
    assert done.returncode == 0, done.stderr
    assert "Megatron's get_pg_size" in done.stdout


def test_an_unknown_name_is_refused_with_the_choices():
    done = run("chekpoint")
    assert done.returncode == 2
    assert "Choose from calls, check, checkpoint, create" in done.stderr


def test_the_trees_have_the_tokens_and_labels_that_their_names_say():
    counts = []
    for tree in sharing.trees(sharing.FOR_A_CPU).values():
        batch = tree.batch(vocabulary=64)
        distinct = sharing.under_a_mask(batch)["input_ids"].numel()
        counts.append((*batch["input_ids"].shape, distinct, int((batch["labels"] >= 0).sum())))
    assert counts == [
        (8, 288, 256 + 8 * 32, 8 * 32),
        (8, 288, 144 + 8 * 144, 8 * 144),
        (8, 288, 32 + 8 * 256, 8 * 256),
        (8, 288, (1 + 2 + 4) * (64 + 2 * 32), 8 * 3 * 32),
    ]


@pytest.mark.slow
def test_the_gpu_benchmark_runs_small():
    done = run("--small", module="benchmarks.gpu")
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("tokens a second") == 4
    assert "background save" in done.stdout
    assert done.stdout.count("given a mask of the tree") == 4
    assert "nothing to share" in done.stdout
