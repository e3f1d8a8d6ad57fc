import os
import pickle
import signal
import subprocess
import sys
import time
from importlib.metadata import version
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
import torch
import torch.distributed as dist
from hypothesis import find

from pgkit import ConfigError
from pgkit.testing import RankError, RankTimeoutError, launch, layouts, run_ranks


def total(scale):
    value = torch.tensor(dist.get_rank() * scale)
    dist.all_reduce(value)
    return dist.get_rank(), value, os.environ["PGKIT_TEST"], Path.cwd()


@pytest.mark.newest
def test_results_come_back_in_rank_order(monkeypatch, tmp_path):
    monkeypatch.setenv("PGKIT_TEST", "set late")
    monkeypatch.chdir(tmp_path)
    assert run_ranks(total, 3, 10) == [(rank, 30, "set late", tmp_path) for rank in range(3)]


def tensors():
    grid = torch.arange(12.0).reshape(3, 4)
    dtypes = [torch.bfloat16, torch.half, torch.bool, torch.cfloat, torch.uint16, torch.float8_e5m2]
    weight = torch.nn.Parameter(grid.clone())
    weight.tensor_model_parallel = True
    views = [grid.T, grid[1:, ::2], grid[0].expand(2, 4), grid.view(torch.int32), grid[1, 1]]
    others = [weight, torch.empty(0, 3), grid.to_sparse(), grid.clone().requires_grad_()]
    return [*(grid.to(dtype) for dtype in dtypes), *views, *others]


def echo(value):
    return value


@pytest.mark.newest
def test_tensors_of_every_kind_go_to_a_rank_and_back():
    sent = {"nested": (SimpleNamespace(tensors=tensors()),)}
    (back,) = run_ranks(echo, 1, sent)
    for got, expected in zip(back["nested"][0].tensors, tensors(), strict=True):
        torch.testing.assert_close(got, expected, rtol=0, atol=0, check_stride=True)
        assert type(got) is type(expected)
        assert (got.requires_grad, vars(got)) == (expected.requires_grad, vars(expected))


def unpickle_a_tensor():
    pickle.loads(pickle.dumps(torch.ones(1)))


@pytest.mark.newest
@pytest.mark.skipif(
    torch.__version__ < (2, 16) or version("megatron-core") < "0.21", reason="it came with these"
)
def test_megatron_still_breaks_torchs_own_pickling():
    with pytest.raises(RankError, match="load_from_bytes"):
        run_ranks(unpickle_a_tensor, 1)


def join_by_environment():
    dist.init_process_group("gloo")
    return dist.get_world_size()


def test_a_function_may_join_the_world_itself():
    assert run_ranks(join_by_environment, 2, backend=None) == [2, 2]


def go_wrong(how, folder):
    child = subprocess.Popen(["sleep", "600"])
    (folder / str(dist.get_rank())).write_text(f"{os.getpid()} {child.pid}")
    dist.barrier()
    if dist.get_rank() == 1:
        if how == "raise":
            raise KeyError("the cause")
        if how == "hang":
            time.sleep(600)
        os.kill(os.getpid(), signal.SIGKILL)
    wait_for_peers()


def wait_for_peers():
    dist.barrier()


def assert_all_ended(folder):
    pids = [int(pid) for file in folder.iterdir() for pid in file.read_text().split()]
    assert pids

    def running(pid):
        try:
            return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    deadline = time.monotonic() + 20
    while any(map(running, pids)):
        assert time.monotonic() < deadline
        time.sleep(0.05)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("how", "timeout", "error", "message"),
    [
        ("raise", 60, RankError, r"(?s)Rank 1 of 3 failed.*in go_wrong.*KeyError: 'the cause'"),
        ("die", 60, RankError, "Rank 1 was killed by SIGKILL"),
        (
            "hang",
            12,  # torch's store client looks up a host name, which can stall for 5 s
            RankTimeoutError,
            r"(?s)rank 0 -.*wait_for_peers.*rank 1 -.*go_wrong.*rank 2 -",
        ),
    ],
)
def test_a_failure_is_told_and_no_process_is_left(how, timeout, error, message, tmp_path):
    with pytest.raises(error, match=message):
        run_ranks(go_wrong, 3, how, tmp_path, timeout=timeout)
    assert_all_ended(tmp_path)


def die_after_a_peer_has_noticed(folder):
    if dist.get_rank() == 0:
        (folder / "noticed").touch()
        raise ConnectionResetError("by peer")
    while not (folder / "noticed").exists():
        time.sleep(0.01)
    time.sleep(0.05)
    os.kill(os.getpid(), signal.SIGKILL)


def test_a_death_is_told_though_a_peers_error_comes_first(tmp_path, monkeypatch):
    # On a busy machine, dying can take a second.
    monkeypatch.setattr(launch, "_DEATH_NOTICE_SECONDS", 30 * launch._DEATH_NOTICE_SECONDS)
    with pytest.raises(RankError, match="Rank 1 was killed by SIGKILL"):
        run_ranks(die_after_a_peer_has_noticed, 2, tmp_path)


@pytest.mark.slow
def test_ranks_end_when_their_caller_is_killed(tmp_path):
    code = (
        "import pathlib, sys; from pgkit.testing import run_ranks;"
        f"from {__name__} import go_wrong;"
        "run_ranks(go_wrong, 2, 'hang', pathlib.Path(sys.argv[1]))"
    )
    root = Path(__file__).parents[2]
    with subprocess.Popen([sys.executable, "-c", code, tmp_path], cwd=root) as caller:
        while sum(file.stat().st_size > 0 for file in tmp_path.iterdir()) < 2:
            assert caller.poll() is None
            time.sleep(0.1)
        caller.kill()
    assert_all_ended(tmp_path)


def lose_two():
    store = dist.group.WORLD.get_group_store()
    store.set(f"connected {dist.get_rank()}", "")
    store.wait([f"connected {rank}" for rank in range(3)])
    if dist.get_rank():
        os.kill(os.getpid(), [signal.SIGKILL, signal.SIGSTOP][dist.get_rank() - 1])
    time.sleep(1)
    return "survived"


def test_expendable_ranks_may_die_or_freeze():
    assert run_ranks(lose_two, 3, expendable=[1, 2]) == ["survived", None, None]


def give_a_group():
    return dist.group.WORLD


def test_bad_input():
    with pytest.raises(ConfigError, match="top level of a module"):
        run_ranks(lambda: None, 1)
    with pytest.raises(ConfigError, match="world_size=1000"):
        run_ranks(total, 1000)
    with pytest.raises(ConfigError, match="timeout=0"):
        run_ranks(total, 1, timeout=0)
    with pytest.raises(RankError, match="cannot pickle"):
        run_ranks(give_a_group, 1)
    with pytest.raises(ConfigError, match="Did you mean 'expt_tp'"):
        layouts(vary=["expert_tp"])


def test_the_strategy_reaches_every_feature_and_shrinks():
    found = find(layouts(16), lambda x: x.vpp and x.ep > 1 and x.cp > 1 and x.expt_tp != x.tp)
    assert found.world_size <= 16
    assert find(layouts(16), lambda x: x.tp > 1).world_size == 2


@pytest.mark.slow
def test_the_plugin_runs_marked_tests_on_ranks(pytester):
    pytester.makepyfile("""
        import os, pytest

        @pytest.mark.ranks(2, timeout=100)
        @pytest.mark.parametrize("highest", [1, 0])
        def test_rank(highest, tmp_path):
            assert int(os.environ["RANK"]) <= highest, "too high"
    """)
    result = pytester.runpytest_subprocess("--strict-markers")
    result.assert_outcomes(passed=1, failed=1)
    result.stdout.fnmatch_lines(["*Rank 1 of 2 failed*", "*too high*"])
