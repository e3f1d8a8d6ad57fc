"""NCCL ranks, and `--rank-backend nccl`."""

import os
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from pgkit import ConfigError, Layout, ProcessGroupCollection
from pgkit.testing import run_ranks
from pgkit.testing.gpus import sharing_variables
from tests.on_nccl import ON_NCCL, runs_on_nccl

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


def test_the_tests_that_are_chosen_for_nccl_exist():
    for path, beginnings in ON_NCCL.items():
        source = (TESTS / path).read_text()
        for beginning in beginnings:
            assert f"def test_{beginning.partition('[')[0]}" in source, (path, beginning)


def test_nccl_gets_the_chosen_tests_and_those_for_gpus(pytester):
    pytester.mkdir("training")
    tests = """
        import pytest
        def test_packed_samples(): ...
        @pytest.mark.slow
        def test_packed_samples_on_more_layouts(): ...
        @pytest.mark.cuda
        def test_cuda(): ...
    """
    pytester.makeini("[pytest]\nmarkers =\n cuda\n slow")
    pytester.makepyfile(**{"training/test_packing": tests, "test_other": tests})
    items, _ = pytester.inline_genitems()
    assert {item.nodeid for item in items if runs_on_nccl(item, pytester.path)} == {
        "training/test_packing.py::test_packed_samples",
        "training/test_packing.py::test_cuda",
        "test_other.py::test_cuda",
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
            dist.init_process_group("gloo")
            with ProcessGroupCollection.create(Layout(2)) as groups:
                assert groups.device.type == "cuda"
                values = [torch.ones(1), torch.ones(1, device=groups.device)]
                for value in values:
                    dist.all_reduce(value, group=groups.dp)
                return values

        def test_totals():
            found = run_ranks(totals, 2, backend=None)
            torch.testing.assert_close(found, [[torch.tensor([2.0])] * 2] * 2)
    """)
    pytester.runpytest_subprocess("--rank-backend", "nccl").assert_outcomes(passed=1)
