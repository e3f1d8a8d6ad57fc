"""LongRoPE, whose frequencies depend on the length of each sequence."""

import functools
from typing import Any

import torch
from megatron.core.models.common.embeddings import rope_utils
from megatron.core.transformer.transformer_block import TransformerBlockSubmodules
from torch import Tensor

from pgkit.families.phi3 import LongRope
from pgkit.kernels.zigzag import packed_positions
from pgkit.models.layers.attention import TorchAttention, packed_bounds
from pgkit.models.layers.tree import tree_of
from pgkit.protocols import Config
from pgkit.upstream.torch.copies import to_device


def adapt(block: TransformerBlockSubmodules, config: Config, first: int, **options: Any) -> None:
    for spec in block.layer_specs:
        attention = spec.submodules.self_attention.submodules
        attention.core_attention = functools.partial(LongRopeAttention, **options)


class LongRopeAttention(TorchAttention):
    """It turns queries and keys itself, in a model that has no rotary embedding."""

    def __init__(self, *args: Any, long_rope: LongRope, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.long_rope = long_rope

    def forward(self, query: Tensor, key: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        rope, cp = self.long_rope, self.pg_collection.cp
        if (packed := kwargs.get("packed_seq_params")) is None:
            bounds = to_device(torch.tensor([0, len(key) * cp.size()]), key.device)
        else:
            bounds = packed_bounds(packed)
        lengths = to_device(
            torch.as_tensor(getattr(packed, "real_lengths", bounds.diff())), key.device
        )
        sequence, positions = packed_positions(bounds, len(key), cp)
        if tree := tree_of(bounds):
            positions = tree.positions
        size = 2 * len(rope.short)
        periods = rope.base ** (torch.arange(0, size, 2, device=key.device) / size)
        frequencies = 1 / (to_device(torch.tensor([rope.short, rope.long]), key.device) * periods)
        angles = positions[:, None] * frequencies[(lengths > rope.context).long()[sequence]]
        angles = angles.repeat(1, 2).view(len(key), *(1,) * (key.dim() - 2), size)
        # With a key-value cache there are fewer queries than keys: the last ones.
        query, key = (
            rope_utils._apply_rotary_pos_emb_bshd(each, angles[-len(each) :], mscale=rope.scale)
            for each in (query, key)
        )
        return super().forward(query, key, *args, **kwargs)
