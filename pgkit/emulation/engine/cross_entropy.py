"""Cross-entropy over a vocabulary that is split between ranks."""

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup

from pgkit.emulation.engine import exchanges


def parallel_cross_entropy(
    inp: Tensor,
    target: Tensor,
    label_smoothing: float = 0.0,
    reduce_loss: bool = False,
    dist_process_group: ProcessGroup | None = None,
    ignore_idx: int = -100,
    is_cg_capturable: bool = False,
    *,
    overwrite_input: bool = False,
    return_argmax: bool = False,
    _input: Tensor | None = None,
) -> Tensor | tuple[Tensor, Tensor]:
    """Each token's loss in fp32, or with `reduce_loss` the mean over those that are not ignored."""
    inp = inp if _input is None else _input
    if inp.dim() != 3 or not inp.numel():
        raise ValueError(f"The logits must have three axes, none empty: {list(inp.shape)}.")
    if inp.dtype not in (torch.bfloat16, torch.float32) or target.dtype != torch.int64:
        raise TypeError(
            "Transformer Engine's cross-entropy takes bf16 or fp32 logits and int64 labels, and "
            f"got {inp.dtype} and {target.dtype}."
        )
    group, width = dist_process_group, inp.size(-1)
    size, first = (1, 0) if group is None else (group.size(), group.rank() * width)
    target = target.reshape(inp.shape[:2])

    own_largest, own_best = inp.detach().max(-1)
    largest = own_largest.to(torch.float32, copy=True)
    if size > 1:
        dist.all_reduce(largest, dist.ReduceOp.MAX, group=group)
    logits = inp - largest[..., None]
    column = (target - first).clamp(0, width - 1)
    picked = logits.gather(-1, column[..., None])[..., 0].masked_fill(column != target - first, 0)
    mean = logits.mean(-1) / size if label_smoothing else torch.zeros_like(picked)
    sums = torch.stack([logits.exp().sum(-1), picked, mean])
    exponentials, picked, mean = sums if group is None else exchanges.summed(sums, group)
    loss: Tensor = exponentials.log() - (1 - label_smoothing) * picked - label_smoothing * mean
    loss = loss.masked_fill(target == ignore_idx, 0)
    if reduce_loss:
        loss = loss.sum() / (target != ignore_idx).sum().clamp(min=1)[None]
    if not return_argmax:
        return loss
    best = (own_best + first).masked_fill(own_largest < largest, size * width)
    if size > 1:
        dist.all_reduce(best, dist.ReduceOp.MIN, group=group)
    return loss, best
