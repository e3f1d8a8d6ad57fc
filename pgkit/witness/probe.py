"""A table of rows at one place in the computation graph."""

from typing import Any

import torch
from torch import Tensor

from pgkit.upstream.megatron.optimizers import keep_out_of_grad_norm
from pgkit.witness.ids import NO_ID, SharedIds
from pgkit.witness.ledger import declare

ENDS = ("head", "tail")


def ids_with_gradient(grad: Tensor, ids: Tensor | SharedIds) -> Tensor:
    """`ids`, with none for each token whose gradient is zero. `grad` may have further axes."""
    grad = grad.flatten(1) if isinstance(ids, SharedIds) else grad.reshape(*ids.shape, -1)
    arrived = (grad.amax(-1) != 0) | (grad.amin(-1) != 0)
    if isinstance(ids, SharedIds):
        arrived, ids = arrived[ids.slots], ids.ids
    return torch.where(arrived, ids, NO_ID)


class _Join(torch.autograd.Function):
    """Hands `hidden` on untouched. A row's gradient is 1 if any of its tokens has a gradient.

    The gradient of `hidden + rows[ids]` would be a sum. That cancels through a LayerNorm, vanishes
    in bf16, and can overflow in fp16 and so skip a step. Adding 0 would also turn -0.0 into 0.0.
    For `counted` ids, it is enough that backward comes here.
    """

    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, rows: Tensor, ids: Tensor | SharedIds | None, counted: bool
    ) -> Tensor:
        ctx.ids, ctx.counted, ctx.capacity, ctx.dtype = ids, counted, len(rows), rows.dtype
        return hidden.detach()  # not a view, which the pipeline schedules refuse to free

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None, None]:
        # Without ids the rows get zeros, since overlapped DDP waits for every parameter.
        reached = grad.new_zeros(ctx.capacity + 1, dtype=ctx.dtype)
        if ctx.ids is not None:
            ids = ctx.ids if ctx.counted else ids_with_gradient(grad, ctx.ids)
            reached.index_fill_(0, ids.flatten(), 1)  # the spare row takes -1, which is no id
        return grad, reached[:-1], None, None


class Probe(torch.nn.Module):
    """One parameter, whose gradient takes the same way to the optimizer as every weight's.

    Attributes:
        place: Twice the number of chunks before this one in the model, plus 1 at the tail.
        replica: This rank's place in the TP and the DP-CP group.
    """

    def __init__(
        self, place: int, rows: Tensor, replica: tuple[int, int], *, sequence_parallel: bool
    ) -> None:
        super().__init__()
        self.place, self.replica = place, replica
        self.rows = torch.nn.Parameter(rows)
        vars(self.rows)["sequence_parallel"] = sequence_parallel  # sum its gradient over TP
        keep_out_of_grad_norm(self.rows)

    def forward(
        self, hidden: Tensor, ids: Tensor | SharedIds | None, *, counted: bool = False
    ) -> Tensor:
        if not torch.is_grad_enabled():
            return hidden
        joined: Tensor = _Join.apply(hidden, self.rows, ids, counted)  # type: ignore[no-untyped-call]
        return joined

    def sharded_state_dict(
        self, prefix: str = "", *args: object, **kwargs: object
    ) -> dict[str, object]:
        """The rows and their optimizer state stay zero, so all stages' are replicas of one."""
        stage, end = divmod(self.place, 2)
        return {f"{prefix}rows": declare(ENDS[end], self.rows, (stage, *self.replica))}
