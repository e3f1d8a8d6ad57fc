"""A rotary embedding by each token's own time, row and column.

Megatron's takes a table of positions, and cuts it by rules that differ between its versions under
packing and context parallelism. Here a rank is given the positions of its own tokens. Their angles
travel in the table's place, so a layer that is computed again gets those of its own pass.
"""

import functools
from typing import Any

import attrs
import torch
from megatron.core.models.common.embeddings import rope_utils
from megatron.core.transformer.attention import SelfAttention
from torch import Tensor

from pgkit.errors import ConfigError
from pgkit.protocols import Chunk
from pgkit.upstream.megatron.language_models import LanguageModel

POSITIONS = "rotary_positions"


def add_multimodal_rotary(chunk: LanguageModel, axes: list[int]) -> None:
    """Let `forward` take `POSITIONS`, as [batch, sequence, 3]. Without them it is unchanged.

    `axes` says which of the three each frequency turns by.
    """
    if chunk.config.fused_single_qkv_rope:
        raise ConfigError("fused_single_qkv_rope=True cannot turn an image's tokens. Leave it out.")
    table = chunk.rotary_pos_emb(2, packed_seq=True)
    table, scale = table if isinstance(table, tuple) else (table, 1.0)  # YaRN has a scale
    angles = _Angles(table[1].flatten().clone(), torch.tensor(axes * 2, device=table.device))
    chunk.register_forward_pre_hook(angles.take_positions, with_kwargs=True)
    chunk.rotary_pos_emb.register_forward_hook(angles.replace_table)
    for module in chunk.modules():
        if isinstance(module, SelfAttention):
            module.__class__ = _turning(module.__class__)
            module.rotary_scale = scale


@attrs.define(eq=False)
class _Angles:
    """An object rather than closures, so that the hooks of a copied chunk are about that copy."""

    frequencies: Tensor
    axes: Tensor
    positions: Tensor | None = None

    def take_positions(self, _chunk: Chunk, args: Any, kwargs: dict[str, Any]) -> Any:
        self.positions = kwargs.get(POSITIONS)
        return args, {name: value for name, value in kwargs.items() if name != POSITIONS}

    def replace_table(self, _rotary: object, _args: object, table: Any) -> object:
        positions, self.positions = self.positions, None
        if positions is None:
            return table
        angles = positions.transpose(0, 1)[..., self.axes] * self.frequencies
        return (angles, *table[1:]) if isinstance(table, tuple) else angles


@functools.cache
def _turning(attention_class: type) -> type:
    bases = (_TurnsEachToken, attention_class)
    return type(attention_class.__name__, bases, {"__module__": attention_class.__module__})


class _TurnsEachToken(SelfAttention):  # type: ignore[misc]
    """Angles are [sequence, batch, size], and Megatron's table has four axes."""

    rotary_scale: float
    _angles: Tensor | None = None

    def forward(self, *args: object, rotary_pos_emb: Any = None, **kwargs: object) -> object:
        if not isinstance(rotary_pos_emb, Tensor) or rotary_pos_emb.dim() != 3:
            return super().forward(*args, rotary_pos_emb=rotary_pos_emb, **kwargs)
        self._angles = rotary_pos_emb[:, :, None]
        try:
            return super().forward(*args, **kwargs)
        finally:
            self._angles = None

    def get_query_key_value_tensors(self, *args: object, **kwargs: object) -> object:
        tensors = super().get_query_key_value_tensors(*args, **kwargs)
        if self._angles is None:
            return tensors
        turn = functools.partial(rope_utils._apply_rotary_pos_emb_bshd, mscale=self.rotary_scale)
        return turn(tensors[0], self._angles), turn(tensors[1], self._angles), *tensors[2:]
