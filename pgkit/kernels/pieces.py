"""Attention on a CPU for queries whose keys lie in several places, with no mask and no copy.

Each piece is one call of the fused kernel behind `scaled_dot_product_attention`. That also gives
the log of each softmax's sum, by which the pieces are weighed. Given the whole result and the
whole sum, its backward gives a piece's exact share. Tensors are [batch, heads, tokens, size].
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor


class Rectangle(NamedTuple):
    """A piece. Its queries see all of its keys, or if `causal`, each sees those up to its own."""

    queries: slice
    keys: slice
    causal: bool


class InPieces(torch.autograd.Function):
    """Each query is in one causal piece, which comes before its others."""

    @staticmethod
    def forward(
        ctx: Any,
        pieces: Sequence[Rectangle],
        scale: float,
        query: Tensor,
        key: Tensor,
        value: Tensor,
    ) -> Tensor:
        context = _like(query)
        log_sums = context.new_empty(query.shape[:-1])
        for piece in pieces:
            own, own_sums = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(
                *_parts(piece, query, key, value), 0.0, piece.causal, scale=scale
            )
            so_far, sums = context[:, :, piece.queries], log_sums[:, :, piece.queries]
            if piece.causal:
                so_far.copy_(own)
                sums.copy_(own_sums)
            else:
                so_far.lerp_(own.to(so_far.dtype), (own_sums - sums).sigmoid()[..., None])
                sums.copy_(torch.logaddexp(sums, own_sums))
        context = context.to(query.dtype)
        ctx.pieces, ctx.scale = pieces, scale
        ctx.save_for_backward(query, key, value, context, log_sums)
        return context

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        *inputs, context, log_sums = ctx.saved_tensors
        totals = [_like(each).zero_() for each in inputs]
        for piece in ctx.pieces:
            grads = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward(
                grad[:, :, piece.queries],
                *_parts(piece, *inputs),
                context[:, :, piece.queries],
                log_sums[:, :, piece.queries],
                0.0,
                piece.causal,
                scale=ctx.scale,
            )
            for total, own in zip(_parts(piece, *totals), grads, strict=True):
                total.add_(own)
        return None, None, *totals  # autograd casts each to its input's dtype


def _parts(piece: Rectangle, query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, ...]:
    return query[:, :, piece.queries], key[:, :, piece.keys], value[:, :, piece.keys]


def _like(tensor: Tensor) -> Tensor:
    """In at least fp32, and with a token's heads side by side, as the layers around have them."""
    batch, heads, tokens, size = tensor.shape
    dtype = torch.promote_types(tensor.dtype, torch.float32)
    return tensor.new_empty(batch, tokens, heads, size, dtype=dtype).transpose(1, 2)
