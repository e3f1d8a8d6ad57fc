"""The simulated GPU computes what the CPU and gloo do, and its records name the right lines."""

import inspect
from importlib.metadata import version
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from packaging.version import Version
from torch.nn.attention import varlen
from torch.nn.functional import scaled_dot_product_attention

from pgkit.testing import run_ranks
from tests.simulated_gpu.records import attention_kernels, host_waits

pytestmark = pytest.mark.simulated_gpu


def trained(device):
    torch.manual_seed(0)
    model = torch.nn.TransformerEncoderLayer(8, 2, 16, dropout=0).to(device)
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
    for _ in range(2):
        model(torch.randn(5, 2, 8).to(device))[..., 0].square().sum().backward()
        optimizer.step()
    return model.state_dict()


def test_training_equals_the_cpus():
    torch.testing.assert_close(trained("cuda:1"), trained("cpu"), check_device=False)


@pytest.mark.ranks(1, backend="cpu:gloo", cuda=True)
def test_importing_a_newer_megatron_initialises_cuda_and_chooses_no_device():
    assert torch.cuda.is_initialized() == (Version(version("megatron-core")) >= Version("0.20"))
    assert not torch._C._cuda_hasPrimaryContext(0)
    torch.ones(1, device="cuda")
    assert [torch._C._cuda_hasPrimaryContext(index) for index in (0, 1)] == [True, False]


def every_collective(device):
    rank, size = dist.get_rank(), dist.get_world_size()

    def own(count=6):
        return torch.arange(count, dtype=torch.float32, device=device) + 10 * rank

    def parts():
        return [own() + peer for peer in range(size)]

    dist.all_reduce(largest := own(), dist.ReduceOp.MAX)
    dist.reduce(reduced := own(), 1)
    dist.broadcast(told := own(), 2)
    dist.all_gather(listed := parts(), own())
    dist.all_gather_into_tensor(gathered := own(18), own())
    dist.reduce_scatter_tensor(share := own(2), own())
    dist.gather(own(), at_root := parts() if rank == 1 else None, 1)
    dist.scatter(dealt := own(), parts() if rank == 1 else None, 1)
    dist.all_to_all_single(routed := own(3 * (rank + 1)), own(), [rank + 1] * 3, [1, 2, 3])
    send = dist.P2POp(dist.isend, own(), (rank + 1) % size)
    receive = dist.P2POp(dist.irecv, passed := own(), (rank - 1) % size)
    for work in dist.batch_isend_irecv([send, receive]):
        work.wait()
    if rank != 1:
        (dist.send if rank else dist.recv)(passed, 2 - rank)
    dist.all_gather_object(names := [None] * size, f"rank {rank}")
    dist.barrier()
    results = [largest, told, *listed, gathered, share, dealt, routed, passed]
    return names, [x.tolist() for x in results + ([reduced, *at_root] if rank == 1 else [])]


def test_collectives_equal_gloos():
    on_gloo = run_ranks(every_collective, 3, "cpu", backend="cpu:gloo")
    assert run_ranks(every_collective, 3, "cuda", backend="nccl") == on_gloo


def test_waits_are_counted_by_line():
    values = torch.arange(4.0, device="cuda", requires_grad=True)
    with host_waits() as waits:
        line = inspect.currentframe().f_lineno
        for _ in range(3):
            values.sum().item()
        values[values > 1].sum().backward()
        torch.tensor([1], device="cuda")
        torch.ones(1).to("cuda", non_blocking=True)
        torch.ones(1).pin_memory().to("cuda", non_blocking=True).mul(2).softmax(0)
        event = torch.cuda.current_stream().record_event()
        assert [event.query() for _ in range(3)] == [False, True, True]
    values.cpu()
    assert {(Path(place).name, reason): count for (place, reason), count in waits.items()} == {
        (f"test_results.py:{line + 2}", "aten::_local_scalar_dense"): 3,
        (f"test_results.py:{line + 3}", "indexing by a mask"): 1,
        ("backward", "indexing by a mask"): 1,
        (f"test_results.py:{line + 4}", "copy to the device"): 1,
        (f"test_results.py:{line + 5}", "copy of memory that is not pinned"): 1,
        (f"test_results.py:{line + 8}", "synchronize"): 1,
    }


@pytest.mark.parametrize(
    ("dtype", "key_heads", "is_masked", "kernel"),
    [
        (torch.bfloat16, 1, False, "flash"),
        (torch.bfloat16, 2, True, "efficient"),
        (torch.bfloat16, 1, True, "math"),
        (torch.float32, 1, False, "math"),
    ],
)
def test_the_attention_kernel_is_recorded(dtype, key_heads, is_masked, kernel):
    query = torch.ones(1, 2, 4, 8, dtype=dtype, device="cuda")
    mask = torch.ones(4, 4, dtype=torch.bool, device="cuda") if is_masked else None
    key = query[:, :key_heads]
    with attention_kernels() as kernels:
        scaled_dot_product_attention(query, key, key, mask, enable_gqa=True)
    assert [name for _, name in kernels] == [kernel]


def test_packed_attention_equals_attention_to_each_sequence():
    tokens = torch.randn(7, 2, 8).bfloat16()
    heads = [part.transpose(0, 1).float() for part in tokens.split([3, 4])]
    apart = [scaled_dot_product_attention(x, x, x, is_causal=True).transpose(0, 1) for x in heads]
    bounds = torch.tensor([0, 3, 7], dtype=torch.int32, device="cuda")
    found = varlen.varlen_attn(*[tokens.cuda()] * 3, bounds, bounds, 4, 4, window_size=(-1, 0))
    torch.testing.assert_close(found.cpu(), torch.cat(apart).bfloat16())
