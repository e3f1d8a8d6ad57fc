"""Attention in plain torch that takes packed sequences and context parallelism."""

import contextlib
import copy
from typing import Any

import torch
from megatron.core import tensor_parallel
from megatron.core.transformer.dot_product_attention import DotProductAttention
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from pgkit._errors import ConfigError


def context_positions(length: int, cp_size: int, device: torch.device | None = None) -> Tensor:
    """[cp_size, length / cp_size]: the positions that each context-parallel rank holds.

    Megatron gives a rank one piece from each end, which evens out causal attention's work.
    """
    positions = torch.arange(length, device=device)
    if cp_size == 1:
        return positions[None]
    pieces = positions.view(2 * cp_size, -1)
    return torch.cat([pieces[:cp_size], pieces[cp_size:].flip(0)], dim=1)


class TorchAttention(DotProductAttention):  # type: ignore[misc]
    """Under context parallelism a rank keeps its queries and gathers all keys and values."""

    def __init__(self, config: Any, *args: Any, **kwargs: Any) -> None:
        unsplit = copy.copy(config)
        unsplit.context_parallel_size = 1  # the base class refuses any other
        super().__init__(unsplit, *args, **kwargs)
        self.config = config

    def forward(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attention_mask: Tensor | None,
        attn_mask_type: Any = None,
        attention_bias: Tensor | None = None,
        packed_seq_params: Any = None,
    ) -> Tensor:
        """Takes [sequence, batch, heads, size], or [tokens, heads, size] when packed."""
        cp_size = self.config.context_parallel_size
        if self.softmax_offset is not None or attention_bias is not None:
            if cp_size > 1 or packed_seq_params is not None:
                raise ConfigError(
                    "An attention bias or softmax offset needs Transformer Engine to work with "
                    "context parallelism or packed sequences. Install it, or turn one of them off."
                )
            stock: Tensor = super().forward(
                query, key, value, attention_mask, attn_mask_type, attention_bias
            )
            return stock

        causal = "causal" in (attn_mask_type or self.attn_mask_type).name
        if cp_size > 1:
            both = torch.cat([key, value], dim=-1)
            both = tensor_parallel.gather_from_sequence_parallel_region(
                both, tensor_parallel_output_grad=True, group=self.pg_collection.cp
            )
            key, value = both.split([key.size(-1), value.size(-1)], dim=-1)
        key, value = key.unflatten(0, (cp_size, -1)), value.unflatten(0, (cp_size, -1))
        if packed_seq_params is None:
            return self._attend(query, key, value, causal, attention_mask).flatten(-2)

        bounds = packed_seq_params.cu_seqlens_q_padded
        bounds = packed_seq_params.cu_seqlens_q if bounds is None else bounds
        lengths = (bounds.diff() // cp_size).tolist()
        sequences = zip(
            query[:, None].split(lengths),
            key[:, :, None].split(lengths, dim=1),
            value[:, :, None].split(lengths, dim=1),
            strict=True,
        )
        return torch.cat([self._attend(q, k, v, causal, None) for q, k, v in sequences]).flatten(1)

    def _attend(
        self, query: Tensor, key: Tensor, value: Tensor, causal: bool, hidden: Tensor | None
    ) -> Tensor:
        """`key` and `value` have a first axis for the rank that they came from."""
        cp_size, length = key.size(0), key.size(0) * key.size(1)
        key, value = key.flatten(0, 1), value.flatten(0, 1)
        window = self.scale_mask_softmax.window_size
        plain = hidden is None and window is None and query.size(0) == length
        visible = None
        if not plain:
            held = context_positions(length, cp_size, query.device)
            # With a key-value cache there are fewer queries than keys: the last ones.
            own = held[self.pg_collection.cp.rank() if cp_size > 1 else 0, -query.size(0) :]
            behind = own[:, None] - held.flatten()
            visible = behind >= 0 if causal else torch.ones_like(behind, dtype=torch.bool)
            if hidden is not None:
                visible = visible & ~hidden[..., held.flatten()].bool()
            if window is not None:
                visible = visible & (behind <= window[0]) & (-behind <= window[1])

        dropout = self.attention_dropout.p if self.training else 0.0
        # Heads differ across TP. Under sequence parallelism the block has forked already.
        forks = dropout > 0 and not self.config.sequence_parallel
        with tensor_parallel.get_cuda_rng_tracker().fork() if forks else contextlib.nullcontext():
            context = scaled_dot_product_attention(
                query.permute(1, 2, 0, 3),
                key.permute(1, 2, 0, 3),
                value.permute(1, 2, 0, 3),
                attn_mask=visible,
                dropout_p=dropout,
                is_causal=plain and causal,
                scale=self.softmax_scale * (self.scale_mask_softmax.scale or 1),
                enable_gqa=query.size(2) != key.size(2),
            )
        return context.permute(2, 0, 1, 3)
