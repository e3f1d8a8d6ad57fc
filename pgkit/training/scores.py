"""Labels' log-probabilities, and entropies, with the vocabulary left split over TP.

From hidden states, the logits exist only a tile at a time, and are made again in backward.
"""

from typing import Any

import torch
import torch.distributed as dist
from megatron.core.tensor_parallel import reduce_from_tensor_model_parallel_region
from torch import Tensor

# A tile's tokens and words. A CPU's stays in its cache, and a GPU's hides its kernels' launches.
_CPU_TILE, _GPU_TILE = (1024, 1024), (4096, 8192)
_NOTHING = -1e30  # the log of an empty sum. Minus infinity would turn an entropy into NaN.


def scores_of_hidden(
    hidden: Tensor,
    weight: Tensor,
    labels: Tensor,
    scales: Tensor,
    words: int,
    tp: dist.ProcessGroup,
    *,
    entropy: bool,
) -> Tensor:
    """[tokens, 2] in fp32: the log-probability, and the entropy or 0.

    Args:
        hidden: [tokens, hidden size], the same on all TP ranks. Each gives part of its gradient.
        weight: This rank's rows of the output layer.
        labels: [tokens].
        scales: [tokens]: what each token's logits are multiplied by.
        words: The size of the whole vocabulary, without the rows that pad it.
        tp: The ranks that share the rows.
        entropy: Whether to compute it.
    """
    first = tp.rank() * len(weight)
    own = min(max(words - first, 0), len(weight))
    scores: Tensor = _TiledScores.apply(  # type: ignore[no-untyped-call]
        hidden.to(weight.dtype), weight, labels - first, scales, own, tp, entropy
    )
    return scores


def scores_of_logits(
    logits: Tensor, labels: Tensor, scales: Tensor, words: int, tp: dist.ProcessGroup
) -> Tensor:
    """The same from this rank's part of the logits, for a model that must make them itself."""

    def total(parts: Tensor) -> Tensor:
        summed: Tensor = reduce_from_tensor_model_parallel_region(parts.sum(-1), group=tp)
        return summed

    ids = torch.arange(logits.size(-1), device=logits.device) + tp.rank() * logits.size(-1)
    logits = (logits.float() * scales[..., None]).masked_fill(ids >= words, _NOTHING)
    dist.all_reduce(most := logits.detach().amax(-1, keepdim=True), dist.ReduceOp.MAX, tp)
    logits = logits - most
    mass = total(odds := logits.exp())
    chosen, mean = total(logits * (ids == labels[..., None])), total(odds * logits) / mass
    return torch.stack([chosen - mass.log(), mass.log() - mean], dim=-1)


def _tiles(hidden: Tensor, words: int) -> tuple[list[slice], list[slice], Tensor]:
    """Rows, columns, and a buffer to share: on a CPU, fresh pages can cost more than a product."""
    rows, columns = _CPU_TILE if hidden.is_cpu else _GPU_TILE
    return (
        [slice(start, start + rows) for start in range(0, len(hidden), rows)],
        [slice(start, min(start + columns, words)) for start in range(0, words, columns)],
        hidden.new_empty(min(rows, len(hidden)) * min(columns, words)),
    )


def _logits(hidden: Tensor, weight: Tensor, scales: Tensor, buffer: Tensor) -> Tensor:
    tile = buffer[: len(hidden) * len(weight)].view(len(hidden), len(weight))
    logits = torch.mm(hidden, weight.T, out=tile)
    return (
        logits.mul_(scales[:, None]) if logits.dtype == scales.dtype else logits * scales[:, None]
    )


def _place(labels: Tensor, words: slice) -> tuple[Tensor, Tensor]:
    """Each label's column in a tile, and whether it is there at all."""
    wanted = labels[:, None] - words.start
    column = wanted.clamp(0, words.stop - words.start - 1)
    return column, column == wanted


def _joined(parts: Tensor) -> Tensor:
    """From [parts of the words, 3, tokens] to [3, tokens]: log mass, label's logit, entropy."""
    masses, chosen, entropies = parts.unbind(1)
    shares = masses.log_softmax(0)
    entropy = (shares.exp() * (entropies - shares)).sum(0)
    return torch.stack([masses.logsumexp(0), chosen.sum(0), entropy])


class _TiledScores(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        labels: Tensor,
        scales: Tensor,
        own: int,
        tp: dist.ProcessGroup,
        entropy: bool,
    ) -> Tensor:
        row_tiles, column_tiles, buffer = _tiles(hidden, own)
        whole = scales.new_empty(3, len(hidden))
        for rows in row_tiles:
            parts = scales.new_zeros(max(len(column_tiles), 1), 3, len(scales[rows]))
            parts[:, 0] = _NOTHING
            for part, words in zip(parts, column_tiles, strict=False):
                logits = _logits(hidden[rows], weight[words], scales[rows], buffer)
                column, inside = _place(labels[rows], words)
                part[1] = (logits.gather(1, column) * inside)[:, 0]
                logits -= (most := logits.amax(1, keepdim=True))
                mass = (odds := logits.exp() if entropy else logits.exp_()).sum(1)
                part[0] = most[:, 0] + mass.log()
                if entropy:
                    part[2] = mass.log() - odds.mul_(logits).sum(1) / mass
            whole[:, rows] = _joined(parts)
        if tp.size() > 1 and len(hidden):
            parts = whole.new_empty(tp.size(), *whole.shape)
            dist.all_gather(list(parts), whole, tp)
            whole = _joined(parts)
        ctx.save_for_backward(hidden, weight, labels, scales, whole)
        ctx.own, ctx.entropy = own, entropy
        return torch.stack([whole[1] - whole[0], whole[2] * entropy], dim=1)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        hidden, weight, labels, scales, (mass, _, entropy) = ctx.saved_tensors
        of_label, of_entropy = (grad * scales[:, None]).split(1, dim=1)
        to_hidden = torch.zeros_like(hidden, dtype=torch.float32)
        to_weight = torch.zeros_like(weight) if ctx.needs_input_grad[1] else None
        row_tiles, column_tiles, buffer = _tiles(hidden, ctx.own)
        for words in column_tiles:
            to_words = None if to_weight is None else to_weight[words].float()
            for rows in row_tiles:
                logits = _logits(hidden[rows], weight[words], scales[rows], buffer)
                log_probs = logits.sub_(mass[rows, None])
                if ctx.entropy:
                    slope = (log_probs + entropy[rows, None]).mul_(-of_entropy[rows])
                    to_logits = log_probs.exp_().mul_(slope.sub_(of_label[rows]))
                else:
                    to_logits = log_probs.exp_().mul_(-of_label[rows])
                column, inside = _place(labels[rows], words)
                to_logits = to_logits.scatter_add_(1, column, of_label[rows] * inside)
                to_logits = to_logits.to(weight.dtype)
                _add_product(to_hidden[rows], to_logits, weight[words])
                if to_words is not None:
                    _add_product(to_words, to_logits.T, hidden[rows])
            if to_weight is not None and to_words is not None:
                to_weight[words] = to_words
        return to_hidden.to(hidden.dtype), to_weight, None, None, None, None, None


def _add_product(total: Tensor, left: Tensor, right: Tensor) -> None:
    if total.dtype == left.dtype:
        total.addmm_(left, right)
    else:
        total += left @ right
