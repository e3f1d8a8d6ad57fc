"""Have DDP reduce and gather its buffers where they lie.

A group of one rank has nothing to send, yet copies the buffer. gloo's reduce-scatter and all-gather
go through a new copy of the whole buffer, whose fresh pages can cost more than the sum itself.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch.distributed as dist
from megatron.core.distributed import param_and_grad_buffer as buffers
from torch import Tensor

from pgkit.upstream.bindings import Change, temporarily, with_distributed
from pgkit.upstream.patches import Scope, patch, under


class _Works(list[Any]):
    def wait(self) -> None:
        while self:
            self.pop(0).wait()


def _is_served(group: dist.ProcessGroup) -> bool:
    return group.size() == 1 or (
        "nccl" not in (kinds := dist.get_backend_config(group)) and "gloo" in kinds
    )


def _is_own_part(part: Tensor, whole: Tensor, group: dist.ProcessGroup) -> bool:
    start = whole.data_ptr() + group.rank() * part.nbytes
    return part.data_ptr() == start and part.nbytes * group.size() == whole.nbytes


class _Reductions:
    """Megatron makes these calls inside a block that gives one handle for all of them."""

    def __init__(self) -> None:
        self._coalescing, self._gather = buffers._coalescing_manager, buffers.dist_all_gather_func
        self._scatter = buffers.dist_reduce_scatter_func
        self._works: _Works | None = None

    @contextlib.contextmanager
    def block(self, group: dist.ProcessGroup, async_ops: bool = False) -> Iterator[object]:
        if not _is_served(group):
            with self._coalescing(group, async_ops=async_ops) as manager:
                yield manager
            return
        with temporarily(self, _works=(works := _Works())):
            yield works
        if not async_ops:
            works.wait()

    def _start(self, call: Callable[..., object], *args: Tensor, **kwargs: object) -> object:
        work = call(*args, **kwargs)
        if self._works is not None and work is not None:
            self._works.append(work)
        return work

    def all_reduce(self, tensor: Tensor, **options: Any) -> object:
        if self._works is not None and options["group"].size() == 1:
            return self._works
        return self._start(dist.all_reduce, tensor, **options)

    def reduce_scatter(self, part: Tensor, whole: Tensor, **options: Any) -> object:
        if self._works is not None and _is_own_part(part, whole, options["group"]):
            return self.all_reduce(whole, **options)
        return self._start(self._scatter, part, whole, **options)

    def all_gather(self, whole: Tensor, part: Tensor, **options: Any) -> object:
        group = options["group"]
        if self._works is None or not _is_own_part(part, whole, group):
            return self._start(self._gather, whole, part, **options)
        for source, piece in enumerate(
            whole.detach().chunk(group.size()) if group.size() > 1 else ()
        ):
            self._start(dist.broadcast, piece, group=group, group_src=source, async_op=True)
        return self._works


@patch(
    "speed",
    Scope.STEP,
    *under(
        ".distributed.param_and_grad_buffer:",
        "_coalescing_manager",
        "dist_all_gather_func",
        "dist_reduce_scatter_func",
        "torch",
    ),
    uses=(".distributed.param_and_grad_buffer:reduce_scatter_with_fp32_accumulation",),
)
def in_place_reductions() -> list[Change]:
    """Reduces and gathers DDP's buffers in place on gloo and on groups of one rank, where
    Megatron's calls would copy them."""
    own, stock = _Reductions(), buffers.dist_reduce_scatter_func
    names: dict[str, object] = {
        "_coalescing_manager": own.block,
        "dist_all_gather_func": own.all_gather,
    }
    if stock is not buffers.reduce_scatter_with_fp32_accumulation:  # the user's DDP has set that
        names["dist_reduce_scatter_func"] = own.reduce_scatter
    return [(buffers, names), with_distributed(buffers, all_reduce=own.all_reduce)]
