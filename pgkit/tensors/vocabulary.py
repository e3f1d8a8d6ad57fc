"""Which of a model's shards have a row for each token, and how many of those rows are real."""

import attrs
import torch

from pgkit.models.heads import own_head
from pgkit.tensors.shard import Shard
from pgkit.upstream.megatron.padding import real_vocabulary


class Vocabularies:
    """Those of the language models inside `root`.

    Megatron lets any output layer differ in rows, even a value or classification head.
    """

    def __init__(self, root: torch.nn.Module | None) -> None:
        self._real_rows: dict[int, int | None] = {}
        self._in_heads: set[int] = set()
        for model in () if root is None else root.modules():
            if not hasattr(model, "vocab_size"):
                continue
            for part in (getattr(model, name, None) for name in ("embedding", "output_layer")):
                if isinstance(part, torch.nn.Module):
                    owners = map(id, part.parameters())
                    self._real_rows |= dict.fromkeys(owners, real_vocabulary(model))
            if (head := own_head(model)) is not None:
                self._in_heads |= set(map(id, head.parameters()))

    def describe(self, shard: Shard) -> Shard:
        if not shard.padded:
            return shard
        if id(shard.owner) in self._in_heads:
            return attrs.evolve(shard, padded=False)
        return attrs.evolve(shard, vocabulary=self._real_rows.get(id(shard.owner)))
