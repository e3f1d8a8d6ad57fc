"""The two ends of a model: an embedding that is also the output weight, or a head in its place."""

import torch
import torch.distributed as dist

from pgkit.collections import ProcessGroupCollection, get_pg_size
from pgkit.models import heads
from pgkit.protocols import Chunk
from pgkit.upstream.megatron.wrappers import unwrap


def settle_tied_weights(chunks: list[Chunk], groups: ProcessGroupCollection) -> None:
    """Make the first and the last stage agree on what they share. All members call it.

    A trainable copy of the embedding would wait for the gradient of a frozen one, and for that of
    one which a head has replaced.
    """
    _settle_head(chunks[-1], groups)
    end = unwrap(chunks[0 if groups.pp.rank() == 0 else -1])
    if get_pg_size(groups.embd) > 1 and _has_embedding_on_both_ends(end):
        weight = end.shared_embedding_or_output_weight()
        own = [weight is not None, weight is not None and weight.requires_grad]
        both = torch.tensor(own, dtype=torch.int64, device=groups.device)
        dist.all_reduce(both, dist.ReduceOp.MIN, groups.embd)
        tied, trainable = map(bool, both.tolist())
        if weight is not None and tied:
            weight.requires_grad_(trainable)
        else:
            heads.untie(end)


def _has_embedding_on_both_ends(model: Chunk) -> bool:
    """Layers of multi-token prediction have a copy of it, even if the output layer is untied."""
    tied = getattr(model, "share_embeddings_and_output_weights", None)
    return bool(tied or (tied is not None and getattr(model.config, "mtp_num_layers", None)))


def _settle_head(chunk: Chunk, groups: ProcessGroupCollection) -> None:
    """A head that is added after `get_model` is on the host, and each rank has drawn its own."""
    heads.adopt_head(chunk)
    if (head := heads.own_head(chunk)) is not None:
        for parameter in heads.replicated_parameters(head.to(groups.device)):
            dist.broadcast(parameter.detach(), group=groups.tp, group_src=0)
