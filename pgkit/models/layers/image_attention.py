"""Causal attention in which the tokens of one image all see each other, as Gemma 3's do."""

from collections.abc import Iterator
from typing import Any

import attrs
import torch
from torch import Tensor

from pgkit.kernels.attention import Attention
from pgkit.models.layers.attention import TorchAttention, packed_lengths, packed_tree
from pgkit.protocols import Chunk


def add_image_attention(chunk: Chunk, tokens_per_image: int) -> None:
    """Let `attention_mask` be integers, [batch, sequence]: how many later tokens each one sees.

    Megatron hands that argument to a layer that it computes again, and a whole mask would grow
    with the square of the length.
    """
    for module in chunk.modules():
        if isinstance(module, TorchAttention):
            module.__class__ = ImageAttention
            module.most_ahead = tokens_per_image - 1


class ImageAttention(TorchAttention):
    most_ahead: int
    _ahead: Iterator[Tensor] | None = None  # for each sequence of the call in progress

    def forward(
        self, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, *args: Any, **how: Any
    ) -> Tensor:
        if attention_mask is None or attention_mask.dtype != torch.int64:
            return super().forward(query, key, value, attention_mask, *args, **how)
        lengths, parts = [len(query)], self.config.context_parallel_size
        if (packed := how.get("packed_seq_params")) is not None and not packed_tree(packed):
            lengths = [length // parts for length in packed_lengths(packed)]
        self._ahead = iter(attention_mask.split(lengths, dim=1))
        try:
            return super().forward(query, key, value, None, *args, **how)
        finally:
            self._ahead = None

    def _has_packed_kernel(self, query: Tensor, value: Tensor) -> bool:
        return self._ahead is None and super()._has_packed_kernel(query, value)

    def _adjusted(self, attention: Attention) -> Attention:
        if self._ahead is None:
            return attention
        ahead = next(self._ahead)
        own = [torch.arange(run.start, run.stop, device=ahead.device) for run in attention.runs]
        ends = torch.cat(own) + ahead + 1
        spans = torch.stack([torch.zeros_like(ends), ends])
        return attrs.evolve(attention, ahead=self.most_ahead, spans=spans)
