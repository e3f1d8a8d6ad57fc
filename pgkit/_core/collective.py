"""Let every rank of a group learn of a failure that only some of them met."""

import pickle
from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch.distributed import ProcessGroup

from pgkit._core.compat.torch.pickling import dumps
from pgkit._ranks import describe_ranks

T = TypeVar("T")


def gather(own: T, group: ProcessGroup) -> dict[int, T]:
    """Every rank's value, by global rank."""
    values: list[Any] = [None] * group.size()
    dist.all_gather_object(values, dumps(own), group)
    return dict(zip(dist.get_process_group_ranks(group), map(pickle.loads, values), strict=True))


def maxima(values: Sequence[int], group: ProcessGroup, device: torch.device) -> list[int]:
    """The largest of each value over the ranks, in one all-reduce."""
    tensor = torch.tensor(values, dtype=torch.int64, device=device)
    dist.all_reduce(tensor, dist.ReduceOp.MAX, group)
    return tensor.tolist()


def first_failure(reports: Mapping[int, T | None]) -> tuple[str, T]:
    """The ranks, in words, that made the first report that is not `None`, and that report."""
    first = next(report for report in reports.values() if report is not None)
    return describe_ranks(sorted(r for r, report in reports.items() if report == first)), first
