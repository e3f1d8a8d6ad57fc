"""What pgkit decides for NCCL."""

import logging
import os
import threading
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d

from pgkit import Layout, ProcessGroupCollection
from pgkit.collections.backends import device_of
from pgkit.collections.collection import members_of
from pgkit.collections.collective import Collective
from pgkit.collections.members import Members
from pgkit.recovery.starting import prepare_world
from pgkit.testing import run_ranks
from pgkit.upstream.torch import aborting, internals

pytestmark = pytest.mark.newest
create = ProcessGroupCollection.create
needs_nccl2 = pytest.mark.skipif(not hasattr(c10d, "ProcessGroupNCCL2"), reason="needs nccl2")


def device_and_recovery_settings(backend):
    dist.init_process_group(backend)
    kind = ProcessGroupCollection(dp=dist.group.WORLD).device.type
    assert Members.of(dist.group.WORLD).device.type == kind
    with mock.patch.object(logging.getLogger("pgkit.recovery"), "warning") as warning:
        prepare_world(None)
    return kind, warning.called, os.environ.get("TORCH_NCCL_ASYNC_ERROR_HANDLING") == "2"


@pytest.mark.cuda
@pytest.mark.parametrize(
    "backend", ["cuda:nccl", "cpu:gloo,cuda:nccl", pytest.param("nccl2", marks=needs_nccl2)]
)
def test_every_spelling_of_nccl_gets_the_gpu_and_recoverys_settings(backend):
    found = run_ranks(device_and_recovery_settings, 1, backend, backend=None, cuda=True)
    assert found == [("cuda", True, True)]


@pytest.mark.cuda
def test_gloo_gets_the_cpu_beside_a_gpu():
    found = run_ranks(
        device_and_recovery_settings, 1, "cpu:gloo,cuda:gloo", backend=None, cuda=True
    )
    assert found == [("cpu", False, False)]


@pytest.mark.cuda
@pytest.mark.ranks(1, backend="nccl")
def test_a_cpu_collection_in_an_nccl_world_gets_further_groups_on_gloo():
    with ProcessGroupCollection(dp=dist.new_group(backend="gloo")) as groups:
        assert dist.get_backend(members_of(groups).group()) == "gloo"


def index_of_gpu(variables, chosen):
    """The world is on gloo, where torch chooses no GPU by itself."""
    del os.environ["LOCAL_RANK"]
    os.environ.update(variables)
    torch.cuda.get_device_properties(0)  # initialises CUDA, as some imports do
    if chosen is not None:
        torch.cuda.set_device(chosen)
    with create(Layout(), backend="nccl") as groups:
        dist.all_reduce(value := torch.ones(1, device="cuda"), group=groups.dp)
        assert value.device == groups.device
        return value.device.index


@pytest.mark.simulated_gpu
@pytest.mark.parametrize(
    ("variables", "chosen", "index"),
    [
        ({"LOCAL_RANK": "5"}, None, 1),
        ({"SLURM_LOCALID": "2"}, None, 2),
        ({"LOCAL_RANK": "1"}, 0, 0),
        ({"LOCAL_RANK": "1"}, 2, 2),
    ],
)
def test_the_gpu_is_the_chosen_one_or_local_ranks(variables, chosen, index):
    assert run_ranks(index_of_gpu, 1, variables, chosen, backend="cpu:gloo", cuda=True) == [index]


@pytest.mark.simulated_gpu
@pytest.mark.ranks(1, backend="cpu:gloo", cuda=True)
def test_without_a_choice_it_is_the_gpu_that_the_world_is_bound_to():
    dist.destroy_process_group()
    options = {"store": dist.HashStore(), "rank": 0, "world_size": 1}
    dist.init_process_group("nccl", device_id=torch.device("cuda", 3), **options)
    assert device_of().index == 3


def group_on(backend):
    return SimpleNamespace(_device_types=["cuda"], _get_backend=lambda _: backend)


@pytest.mark.parametrize("name", ["nccl2", "nccl-lazy"])
def test_nccl2_groups_are_aborted_at_the_same_time(name):
    together = threading.Barrier(3, timeout=20)
    aborts = mock.Mock(side_effect=together.wait)
    aborting.abort_groups([group_on(SimpleNamespace(name=lambda: name, abort=aborts))] * 3)
    assert len(aborts.call_args_list) == 3


def test_groups_of_the_older_nccl_are_aborted_in_one_call():
    backend = mock.Mock(spec=["name", "abort", "_group_start", "_group_end"])
    backend.name.return_value = "nccl"
    aborting.abort_groups([group_on(backend)] * 2)
    calls = [call[0] for call in backend.method_calls if call[0] != "name"]
    assert calls == ["_group_start", "abort", "abort", "_group_end"]


@needs_nccl2
@pytest.mark.ranks(1)
def test_the_guard_against_an_aborted_collective_knows_torchs_own_nccl2():
    options = c10d.ProcessGroupNCCL.Options()
    options.lazy_init = True
    backend = c10d.ProcessGroupNCCL2(dist.HashStore(), 0, 1, options, torch.device("cuda", 0))
    # Kept until the rank is ended, because destroying it needs a GPU.
    torch.cuda.synchronize = lambda kept=backend: None
    assert not hasattr(backend, "_group_start")
    assert not aborting.may_have_failed_silently([group_on(backend)], lambda: False)
    assert aborting.may_have_failed_silently([group_on(backend)], lambda: True)


def sum_over_gpus(backend):
    dist.init_process_group(backend)
    with create(Layout(3)) as groups:
        with Collective(Members.of(groups.dp)).checking("make a tensor"):
            value = torch.ones(1, device=groups.device)
        dist.all_reduce(value, group=groups.dp)
        return groups.device.type, value.item()


@pytest.mark.cuda
@pytest.mark.parametrize("backend", [None, "nccl", "cpu:gloo,cuda:nccl"])
def test_each_way_to_ask_for_nccl(backend):
    assert run_ranks(sum_over_gpus, 3, backend, backend=None, cuda=True) == [("cuda", 3)] * 3


@pytest.mark.cuda
@pytest.mark.ranks(2, backend="nccl")
def test_aborting_ends_a_wait_on_nccl_and_the_guard_tells():
    aborting.outlive_nccl_errors()
    groups = create(Layout(2))
    value, aborted = torch.ones(1, device=groups.device), threading.Event()
    dist.all_reduce(value, group=groups.dp)
    assert not aborting.may_have_failed_silently([groups.dp], aborted.is_set)
    if dist.get_rank() == 0:
        dist.all_reduce(value, group=groups.dp, async_op=True)
        aborted.set()
        aborting.abort_groups([groups.dp])
        assert aborting.may_have_failed_silently([groups.dp], aborted.is_set)
        internals.default_store().set("aborted", "")
    internals.default_store().wait(["aborted"])
