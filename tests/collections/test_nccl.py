"""What pgkit decides for NCCL. Without a GPU, gloo carries the traffic under NCCL's names."""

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
from pgkit.collections.backends import checked_backend, device_of
from pgkit.collections.collection import members_of
from pgkit.collections.collective import Collective
from pgkit.collections.members import Members
from pgkit.recovery.joining import prepare_world
from pgkit.testing import run_ranks
from pgkit.upstream.torch import aborting, internals

pytestmark = pytest.mark.newest
create = ProcessGroupCollection.create
needs_nccl2 = pytest.mark.skipif(not hasattr(c10d, "ProcessGroupNCCL2"), reason="needs nccl2")


def pretend_gpus(count):
    """For the rest of this rank's life."""
    chosen = []
    torch.cuda.is_available, torch.cuda.device_count = lambda: True, lambda: count
    torch.cuda.is_initialized, torch.cuda.set_device = lambda: True, chosen.append  # as by imports
    torch._C._cuda_hasPrimaryContext = chosen.__contains__
    internals.current_cuda_index = lambda: chosen[-1] if chosen else 0
    return chosen


def pretend_world(name, config):
    world = dist.group.WORLD
    c10d._world.pg_map[world] = (name, c10d._world.pg_map[world][1])
    c10d._world.pg_backend_config[world] = config


@pytest.mark.ranks(1)
def test_every_spelling_of_nccl_gets_the_gpu_and_recoverys_settings():
    pretend_gpus(1)
    for name, config, kind in [
        ("undefined", "cuda:nccl", "cuda"),
        ("nccl2", "cuda:nccl2", "cuda"),
        ("cpu:gloo,cuda:nccl", "cpu:gloo,cuda:nccl", "cuda"),
        ("undefined", "cpu:gloo", "cpu"),
        ("gloo", "cpu:gloo,cuda:gloo", "cpu"),
    ]:
        pretend_world(name, config)
        assert ProcessGroupCollection(dp=dist.group.WORLD).device.type == kind
        assert Members.of(dist.group.WORLD).device.type == kind
        logger = logging.getLogger("pgkit.recovery")
        with mock.patch.dict(os.environ), mock.patch.object(logger, "warning") as warning:
            prepare_world(None)
            spared = os.environ.get("TORCH_NCCL_ASYNC_ERROR_HANDLING") == "2"
        assert spared == warning.called == (kind == "cuda")


@pytest.mark.ranks(1)
def test_a_cpu_collection_in_an_nccl_world_gets_further_groups_on_gloo():
    own = dist.new_group(backend="gloo")
    pretend_world("nccl", "cuda:nccl")
    with ProcessGroupCollection(dp=own) as groups:
        assert dist.get_backend(members_of(groups).group()) == "gloo"


@pytest.mark.ranks(1)
def test_the_gpu_is_the_chosen_one_or_the_bound_one_or_local_ranks():
    chosen = pretend_gpus(4)
    pretend_world("nccl", "cuda:nccl")
    os.environ["LOCAL_RANK"] = "5"
    assert device_of().index == 1
    dist.group.WORLD.bound_device_id = torch.device("cuda", 3)
    assert device_of().index == 1
    chosen.clear()
    assert device_of().index == 3
    for index in (0, 2):
        chosen[:] = [index]
        assert device_of().index == index
    chosen.clear()
    dist.group.WORLD.bound_device_id = None
    del os.environ["LOCAL_RANK"]
    os.environ["SLURM_LOCALID"] = "2"
    assert device_of().index == 2


@needs_nccl2
@pytest.mark.ranks(1)
def test_nccl2_is_bound_to_the_chosen_gpu_and_not_split_from_the_world():
    class Reached(Exception):
        pass

    def constructor(store, rank, size, options, device):
        raise Reached(str(device))

    pretend_gpus(4).append(2)
    dist.group.WORLD.bound_device_id = torch.device("cuda", 0)
    with mock.patch.multiple(c10d, ProcessGroupNCCL2=constructor, ProcessGroupNCCLLazy=constructor):
        for backend in ("nccl", "nccl2", "nccl-lazy", "cuda:nccl"):
            assert checked_backend(backend) == backend
            with pytest.raises(Reached, match="cuda:2"):
                create(Layout(), backend=backend)
        with pytest.raises(Reached, match="cuda:0"):  # once this fails, torch needs no telling
            internals.new_named_group("left", [0], "nccl", dist.default_pg_timeout, "alone")
    assert dist.group.WORLD.bound_device_id == torch.device("cuda", 0)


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
