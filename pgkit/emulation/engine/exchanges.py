"""Collectives that autograd can go through. They gather and scatter along the first axis."""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup

_Collective = Callable[[Tensor, ProcessGroup], Tensor]


def gathered(tensor: Tensor, group: ProcessGroup) -> Tensor:
    return _exchanged(tensor, group, _all_gather, _reduce_scatter)


def summed_and_scattered(tensor: Tensor, group: ProcessGroup) -> Tensor:
    return _exchanged(tensor, group, _reduce_scatter, _all_gather)


def summed(tensor: Tensor, group: ProcessGroup) -> Tensor:
    """For a sum that every rank goes on with alike."""
    return _exchanged(tensor, group, _all_reduce, _same)


def with_summed_gradient(tensor: Tensor, group: ProcessGroup) -> Tensor:
    return _exchanged(tensor, group, _same, _all_reduce)


def _exchanged(
    tensor: Tensor, group: ProcessGroup, there: _Collective, back: _Collective
) -> Tensor:
    if group.size() == 1:
        return tensor
    result: Tensor = _Exchange.apply(tensor, group, there, back)  # type: ignore[no-untyped-call]
    return result


class _Exchange(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, tensor: Tensor, group: ProcessGroup, there: _Collective, back: _Collective
    ) -> Tensor:
        ctx.group, ctx.back = group, back
        return there(tensor, group)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return ctx.back(grad, ctx.group), None, None, None


def _same(tensor: Tensor, group: ProcessGroup) -> Tensor:
    return tensor


def _all_reduce(tensor: Tensor, group: ProcessGroup) -> Tensor:
    total = tensor.clone(memory_format=torch.contiguous_format)
    dist.all_reduce(total, group=group)
    return total


def _all_gather(tensor: Tensor, group: ProcessGroup) -> Tensor:
    whole = tensor.new_empty(len(tensor) * group.size(), *tensor.shape[1:])
    dist.all_gather_into_tensor(whole, tensor.contiguous(), group=group)
    return whole


def _reduce_scatter(tensor: Tensor, group: ProcessGroup) -> Tensor:
    if len(tensor) % group.size():
        raise ValueError(f"{len(tensor)} tokens cannot be split over {group.size()} ranks.")
    part = tensor.new_empty(len(tensor) // group.size(), *tensor.shape[1:])
    dist.reduce_scatter_tensor(part, tensor.contiguous(), group=group)
    return part
