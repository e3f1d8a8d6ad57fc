"""The hand-over on NCCL, with a GPU for each process."""

import os
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

from pgkit import GroupError, Layout, ProcessGroupCollection, hf
from pgkit.rollout import WeightReceiver, WeightSender
from pgkit.tensors.transfer.executor import Executor
from pgkit.upstream.torch.link import Link
from tests.hf import tiny
from tests.rollout.ends import run_ends

pytestmark = [
    pytest.mark.cuda,
    pytest.mark.skipif(torch.cuda.device_count() < 4, reason="needs four GPUs"),
]
SECONDS = 8


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    tiny.reference("llama").save_pretrained(folder := tmp_path_factory.mktemp("llama"))
    return folder


def fail(*_):
    raise torch.OutOfMemoryError("no room")


def send(store, layout, source):
    torch.cuda.set_device(2)
    dist.init_process_group(
        "nccl", store=dist.HashStore(), rank=0, world_size=1, device_id=torch.device("cuda", 2)
    )
    with ProcessGroupCollection.create(layout) as groups:
        model = hf.from_pretrained(source, groups=groups, progress=False)
        torch.cuda.set_device(1)
        store.set("loaded", "")
        for backend in ("gloo", None):
            with WeightSender(model, store, receivers=1, backend=backend, bucket_bytes=8192) as end:
                end.send()
        for message in ("failed to move the weights", "Receiver 0 died or timed out"):
            with WeightSender(model, store, receivers=1, timeout=SECONDS) as sender:
                with pytest.raises(GroupError, match=message):
                    sender.send()
                assert sender.version == 0
    assert "TORCH_NCCL_BLOCKING_WAIT" not in os.environ


def receive(store, index, source):
    """Its current GPU is 0, and torch would guess 1. Most of its targets are on 3."""
    torch.cuda.set_device(0)
    expected = tiny.stored(source)
    store.wait(["loaded"])
    for backend in ("gloo", None):
        targets = {name: torch.zeros_like(each, device="cuda:3") for name, each in expected.items()}
        targets["model.norm.weight"] = torch.zeros(32, device="cuda:1")
        with WeightReceiver(store, targets, index=0, count=1, backend=backend) as receiver:
            receiver.receive()
            used = receiver._transfer._link.device
        assert used == torch.device("cpu" if backend else "cuda:3")
        assert torch.cuda.current_device() == 0
        tiny.assert_same_bits(targets, expected)

    Executor.run = fail
    with WeightReceiver(store, targets, index=0, count=1, timeout=SECONDS) as receiver:
        with pytest.raises(GroupError, match="failed to move the weights"):
            receiver.receive()
        assert receiver.version is None
    Executor.run = lambda *_: os._exit(0)
    WeightReceiver(store, targets, index=0, count=1, timeout=SECONDS).receive()


def test_each_end_uses_its_tensors_gpu_and_a_lost_receiver_is_an_error(source):
    run_ends(send, receive, Layout(), 1, source, cuda=True, expendable=[1], timeout=300)


@pytest.mark.simulated_gpu
@pytest.mark.ranks(2, cuda=True)
def test_a_backend_that_connects_as_it_is_made_is_told_the_gpu():
    from tests.simulated_gpu.nccl import EagerBackend

    dist.ProcessGroupNCCL, rank = EagerBackend, dist.get_rank()
    gpu, store = torch.device("cuda", 3 - rank), dist.group.WORLD.get_group_store()
    link = Link("nccl", store, rank, 2, timedelta(seconds=60), gpu)
    link.post([(value := torch.full((1,), rank + 5, device=gpu), 1 - rank, rank == 0)])()
    assert value.item() == 5
    link.close(abort=False)
