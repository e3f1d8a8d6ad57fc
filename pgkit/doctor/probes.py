"""What one rank finds out for `pgkit doctor`."""

import statistics
import time

import torch
import torch.distributed as dist
from torch.distributed import ProcessGroup

from pgkit.errors import GroupError
from pgkit.layout.ranks import abbreviate

_LATENCY_ROUNDS, _BANDWIDTH_ROUNDS = 15, 3


def check_members(group: ProcessGroup, expected: tuple[int, ...], device: torch.device) -> None:
    """Have each member say its global rank, and compare with the layout's, in order."""
    heard = [torch.tensor([-1], device=device) for _ in range(group.size())]
    dist.all_gather(heard, torch.tensor([dist.get_rank()], device=device), group)
    found = tuple(torch.cat(heard).tolist())
    if found != expected:
        raise GroupError(f"The group holds ranks {abbreviate(found)}, not {abbreviate(expected)}.")


def measure(group: ProcessGroup, device: torch.device, size_in_bytes: int) -> dict[str, float]:
    """The median time of a one-element all-reduce, and the bus bandwidth of a large one."""
    members = group.size()
    large = torch.empty(max(size_in_bytes // 4, 1), dtype=torch.float32, device=device)
    latency = _all_reduce_seconds(large[:1], group, _LATENCY_ROUNDS)
    seconds = _all_reduce_seconds(large, group, _BANDWIDTH_ROUNDS)
    # As in nccl-tests: what each link carries, so that groups of different sizes compare.
    return {"latency": latency, "bandwidth": 2 * (members - 1) / members * large.nbytes / seconds}


def _all_reduce_seconds(tensor: torch.Tensor, group: ProcessGroup, rounds: int) -> float:
    times = []
    for _ in range(1 + rounds):
        tensor.fill_(1)
        _finish(tensor.device)
        start = time.perf_counter()
        dist.all_reduce(tensor, group=group)
        _finish(tensor.device)
        times.append(time.perf_counter() - start)
    if not bool((tensor == group.size()).all()):
        raise GroupError(f"An all-reduce of ones over {group.size()} ranks gave a wrong sum.")
    return statistics.median(times[1:])  # the first round connects and warms up


def _finish(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)
