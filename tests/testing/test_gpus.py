"""NCCL ranks, and `--rank-backend nccl`."""

import os
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from pgkit import ConfigError, Layout, ProcessGroupCollection
from pgkit.testing import run_ranks
from pgkit.testing.gpus import sharing_variables
from tests.on_nccl import ONLY_ON_GLOO, runs_on_nccl

TESTS = Path(__file__).parents[1]


def test_ranks_share_gpus_only_if_there_are_too_few():
    assert sharing_variables(1, 2, 2) == sharing_variables(1, 2, 0) == {}
    seats = [sharing_variables(rank, 5, 2) for rank in range(5)]
    assert [seat["LOCAL_RANK"] for seat in seats] == list("01010")
    assert len({seat["NCCL_HOSTID"] for seat in seats}) == 5
    assert {(s["NCCL_SOCKET_IFNAME"], s["NCCL_IB_DISABLE"]) for s in seats} == {("lo", "1")}


@pytest.mark.slow
def test_nccl_without_a_gpu_is_a_clear_error(monkeypatch, pytester):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    with pytest.raises(ConfigError, match="backend='nccl' needs a GPU"):
        run_ranks(os.getpid, 2, backend="nccl")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    result = pytester.runpytest_subprocess("--rank-backend", "nccl")
    assert result.ret == pytest.ExitCode.USAGE_ERROR
    result.stderr.fnmatch_lines(["*--rank-backend nccl needs a GPU*"])


# Python runs this in each new process. It answers for one GPU, and puts gloo under NCCL's name.
ONE_PRETENDED_GPU = """
import torch, torch.distributed as dist
torch.cuda.device_count = lambda: 1
torch.cuda.set_device = lambda index: setattr(torch, "chosen", index)
real = dist.init_process_group
def init_process_group(backend, **options):
    torch.asked = backend
    real("gloo", **options)
dist.init_process_group = init_process_group
"""
WRITTEN_FOR_GLOO = """
import os, pytest, torch, torch.distributed as dist
from pgkit.testing import run_ranks

def seat(*backend):
    if not dist.is_initialized():
        dist.init_process_group(*backend)
    return torch.asked, torch.chosen, os.environ["LOCAL_RANK"], "NCCL_HOSTID" in os.environ

@pytest.mark.ranks(2)
def test_marker():
    assert seat() == ("cpu:gloo,cuda:nccl", 0, "0", True)

def test_a_rank_that_joins_by_itself():
    assert run_ranks(seat, 1, "gloo", backend=None) == [("cpu:gloo,cuda:nccl", 0, "0", False)]
"""


@pytest.mark.slow
def test_the_option_moves_ranks_to_nccl(pytester):
    pytester.makepyfile(sitecustomize=ONE_PRETENDED_GPU, test_suite=WRITTEN_FOR_GLOO)
    pytester.runpytest_subprocess("--rank-backend", "nccl").assert_outcomes(passed=2)


def test_the_tests_that_stay_on_gloo_exist():
    for entry in ONLY_ON_GLOO:
        path, _, name = entry.partition("::")
        assert (TESTS / path).exists(), entry
        assert not name or f"def {name}(" in (TESTS / path).read_text(), entry


def test_nccl_gets_the_tests_that_start_ranks(pytester):
    for folder in ("cli", "training"):
        pytester.mkdir(folder)
    marked = """
        import pytest
        def test_plain(): ...
        @pytest.mark.ranks(1)
        def test_ranks(): ...
        @pytest.mark.cuda
        def test_cuda(): ...
    """
    direct = "from pgkit.testing import run_ranks\ndef test_direct(): ..."
    pytester.makeini("[pytest]\nmarkers = cuda")
    pytester.makepyfile(**{"cli/test_a": marked, "training/test_b": marked, "test_c": direct})
    items, _ = pytester.inline_genitems()
    assert {item.nodeid for item in items if runs_on_nccl(item, pytester.path)} == {
        "cli/test_a.py::test_cuda",
        "training/test_b.py::test_cuda",
        "training/test_b.py::test_ranks",
        "test_c.py::test_direct",
    }


def total():
    with ProcessGroupCollection.create(Layout(dist.get_world_size())) as groups:
        value = torch.ones(1, device=groups.device)
        dist.all_reduce(value, group=groups.dp)
        return value


@pytest.mark.cuda
def test_more_nccl_ranks_than_gpus():
    size = torch.cuda.device_count() + 1
    results = run_ranks(total, size, backend="nccl")
    assert [(value.is_cuda, value.item()) for value in results] == [(True, size)] * size


@pytest.mark.cuda
def test_a_suite_for_gloo_runs_on_gpus(pytester):
    pytester.makepyfile("""
        import torch, torch.distributed as dist
        from pgkit import Layout, ProcessGroupCollection
        from pgkit.testing import run_ranks

        def totals():
            with ProcessGroupCollection.create(Layout(2)) as groups:
                assert groups.device.type == "cuda"
                values = [torch.ones(1), torch.ones(1, device=groups.device)]
                for value in values:
                    dist.all_reduce(value, group=groups.dp)
                return values

        def test_totals():
            torch.testing.assert_close(run_ranks(totals, 2), [[torch.tensor([2.0])] * 2] * 2)
    """)
    pytester.runpytest_subprocess("--rank-backend", "nccl").assert_outcomes(passed=1)
