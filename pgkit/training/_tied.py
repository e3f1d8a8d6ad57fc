"""An embedding that is also the output weight, and so has a copy on the last stage."""

from typing import Any

import torch
import torch.distributed as dist

from pgkit.collections import ProcessGroupCollection, get_pg_size
from pgkit.mcore.wrappers import unwrap


def settle_tied_weights(chunks: list[Any], groups: ProcessGroupCollection) -> None:
    """They are one weight, and a trainable copy would wait for the frozen one's gradient."""
    end = unwrap(chunks[0 if groups.pp.rank() == 0 else -1])
    if get_pg_size(groups.embd) > 1 and getattr(end, "share_embeddings_and_output_weights", False):
        weight = end.shared_embedding_or_output_weight()
        trainable = torch.tensor(int(weight.requires_grad), device=groups.device)
        dist.all_reduce(trainable, dist.ReduceOp.MIN, groups.embd)
        weight.requires_grad_(bool(trainable))
