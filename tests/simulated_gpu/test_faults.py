"""The simulated GPU raises on each planted fault, and lets its sound twin pass."""

import os
import threading
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

from pgkit.testing import RankError, run_ranks

pytestmark = pytest.mark.simulated_gpu
SHORT = timedelta(seconds=2)


def ones(device="cuda"):
    return torch.ones(4, device=device)


@pytest.mark.parametrize("other", ["cpu", "cuda:0"])
@pytest.mark.parametrize(
    "call",
    [
        torch.add,
        torch.dot,
        lambda a, b: torch.cat([a, b]),
        lambda a, b: torch._foreach_mul([a], [b]),
    ],
)
def test_mixed_devices(call, other):
    with pytest.raises(RuntimeError, match=f"same device, but found cuda:1 and {other}"):
        call(ones("cuda:1"), ones(other))
    call(ones("cuda:1"), ones(other).to("cuda:1"))


def test_the_host_may_give_numbers_and_indices_but_not_take_them():
    assert (ones() * torch.tensor(2.0))[torch.tensor([0, 3])].tolist() == [2, 2]
    with pytest.raises(RuntimeError, match="same device"):
        ones("cpu")[torch.tensor([0, 3], device="cuda")]
    with pytest.raises(RuntimeError, match="'cuda' device type for generator"):
        ones().normal_(generator=torch.Generator())
    ones().normal_(generator=torch.Generator("cuda"))


def test_a_new_thread_is_on_the_first_device():
    made = []
    with torch.cuda.device(2):
        thread = threading.Thread(target=lambda: made.append(ones()))
        thread.start()
        thread.join()
        assert (ones().device.index, made[0].device.index) == (2, 0)
    with pytest.raises(RuntimeError, match="invalid device ordinal"):
        ones(f"cuda:{torch.cuda.device_count()}")


def test_freed_memory():
    tensor = ones()
    view, before = tensor[2:], torch.cuda.memory_allocated()
    tensor.untyped_storage().resize_(0)
    assert torch.cuda.memory_allocated() == before - 16
    with pytest.raises(RuntimeError, match="storage is freed"):
        view.sum()
    tensor.untyped_storage().resize_(16)
    assert view.isnan().all()
    tensor.fill_(3)
    assert view.sum() == 6


@pytest.mark.parametrize(
    "read", [lambda x: x.tolist(), torch.sum, torch.clone, lambda x: x[1].item()]
)
def test_a_copy_to_the_host_that_was_not_waited_for(read):
    first = ones("cuda:1").to("cpu", non_blocking=True)
    between = torch.cuda.current_stream(1).record_event()
    second = ones("cuda:1").to("cpu", non_blocking=True)
    torch.cuda.synchronize(0)
    with pytest.raises(RuntimeError, match="not waited for"):
        read(first)
    between.synchronize()
    read(first)
    with pytest.raises(RuntimeError, match="not waited for"):
        read(second)
    torch.cuda.synchronize(1)
    assert first.tolist() == second.tolist() == [1] * 4


def test_an_array_of_a_late_copy_holds_junk_until_the_wait():
    array = ones().to("cpu", non_blocking=True).numpy()
    assert 1 not in array
    torch.cuda.synchronize()
    assert array.tolist() == [1] * 4


def test_a_copy_back_to_the_device_needs_no_wait():
    on_host = ones().to("cpu", non_blocking=True)
    assert on_host.to("cuda", non_blocking=True).sum() == 4


@pytest.mark.ranks(2, backend="nccl")
def test_tensors_that_nccl_refuses():
    with pytest.raises(RuntimeError, match="No backend type associated with device type cpu"):
        dist.all_reduce(ones("cpu"))
    with pytest.raises(ValueError, match="contiguous"):
        dist.all_reduce(ones()[::2])
    dist.all_reduce(on_device := ones())
    dist.all_reduce(on_host := ones("cpu"), group=dist.new_group(backend="cpu:gloo,cuda:nccl"))
    assert on_device.tolist() == on_host.tolist() == [2] * 4
    with pytest.raises(RuntimeError, match=r"bound to device cuda:\d but .* on cuda:3"):
        dist.all_reduce(ones("cuda:3"))


@pytest.mark.ranks(2, backend="nccl")
def test_a_collective_that_was_not_waited_for():
    other_group = dist.new_group()
    memory = torch.ones(16, device="cuda")
    part, whole, beside = memory[:4], memory[4:12], memory[12:]
    work = dist.all_gather_into_tensor(whole, part, async_op=True)
    for fault in (
        whole[7:].sum,
        part.zero_,
        lambda: dist.all_reduce(whole, group=other_group),
        lambda: memory.untyped_storage().resize_(0),
    ):
        with pytest.raises(RuntimeError, match="collective that was not waited for"):
            fault()
    beside.add_(part)
    work.wait()
    assert whole.sum() == 8
    dist.all_reduce(whole, async_op=True)
    torch.cuda.synchronize()
    assert whole.sum() == 16


def sum_on_first_device(poses_as_host):
    if poses_as_host:
        os.environ["NCCL_HOSTID"] = os.environ["RANK"]
    dist.init_process_group("nccl", device_id=torch.device("cuda", 0))
    dist.all_reduce(total := ones("cuda:0"))
    return total.tolist()


def test_two_ranks_on_one_device():
    with pytest.raises(RankError, match="Duplicate GPU detected: rank 0 and rank 1"):
        run_ranks(sum_on_first_device, 2, False, backend=None, cuda=True)
    assert run_ranks(sum_on_first_device, 2, True, backend=None, cuda=True) == [[2] * 4] * 2


def wait_for_a_peer_that_left(handling):
    os.environ["TORCH_NCCL_ASYNC_ERROR_HANDLING"] = handling
    dist.barrier()
    group = dist.new_group(timeout=SHORT)
    dist.all_reduce(total := ones(), group=group)
    if dist.get_rank() == 0:
        dist.all_reduce(total, group=group)
    return group._get_backend(total.device).get_error().name


def test_a_timeout_ends_the_process_or_else_raises_nothing():
    with pytest.raises(RankError, match="Rank 0 was killed by SIGABRT"):
        run_ranks(wait_for_a_peer_that_left, 2, "3", backend="nccl")
    assert run_ranks(wait_for_a_peer_that_left, 2, "2", backend="nccl") == ["TIMEOUT", "SUCCESS"]
