"""Norms and scaling of lists of tensors. A value that is not finite sets the flag to 1."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from pgkit.emulation.engine.base import widened

_Lists = Sequence[Sequence[Tensor]]


def local_part(tensor: Tensor) -> Tensor:
    """This rank's shard of a DTensor, or any other tensor itself."""
    return getattr(tensor, "_local_tensor", tensor)


class MultiTensorApply:
    def __init__(self, chunk_size: int) -> None:
        self.chunk_size = chunk_size

    def __call__(
        self, op: Callable[..., Any], noop_flag_buffer: Tensor, tensor_lists: _Lists, *args: object
    ) -> Any:
        """As in the library, the result is `None` if all the tensors are empty."""
        rows = [[local_part(each) for each in row] for row in zip(*tensor_lists, strict=True)]
        lists = list(zip(*(row for row in rows if row[0].numel()), strict=True))
        return op(self.chunk_size, noop_flag_buffer, lists, *args) if lists else None


multi_tensor_applier = MultiTensorApply(2048 * 32)


@torch.no_grad()
def multi_tensor_scale(
    chunk_size: int, noop_flag: Tensor, tensor_lists: _Lists, scale: float | Tensor
) -> None:
    """Writes the first list, times `scale`, into the second."""
    for source, target in zip(*tensor_lists, strict=True):
        noop_flag.masked_fill_(~source.isfinite().all(), 1)
        target.copy_((widened(source) * scale).view_as(target))


multi_tensor_scale_tensor = multi_tensor_scale


@torch.no_grad()
def multi_tensor_l2norm(
    chunk_size: int, noop_flag: Tensor, tensor_lists: _Lists, per_tensor: bool | None = None
) -> tuple[Tensor, Tensor]:
    """The norm of all the tensors together, and with `per_tensor` that of each."""
    squares = torch.stack([each.float().square().sum() for each in tensor_lists[0]])
    total = squares.sum(0, keepdim=True).sqrt()
    noop_flag.masked_fill_(~total.isfinite(), 1)
    return total, squares.sqrt() if per_tensor else squares[:0]
