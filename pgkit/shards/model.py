"""Where each of a rank's tensors lies in the whole model, as Megatron's modules declare it."""

from collections.abc import Iterator, Mapping
from typing import Any

import attrs
import torch
from megatron.core.dist_checkpointing.mapping import ShardedTensor, ShardedTensorFactory

from pgkit._errors import ConfigError
from pgkit.collections import ProcessGroupCollection
from pgkit.mcore.wrappers import Model, chunks_of, unwrap
from pgkit.shards.aliases import canonical_keys
from pgkit.shards.box import Box


@attrs.frozen(eq=False)
class Shard:
    """One box of the whole tensor `key`, held by this rank.

    Attributes:
        key: Megatron's checkpoint name. It is the same under every layout.
        global_shape: Of the whole tensor. Its first `stacked_axes` axes count layers or experts.
        tensor: A detached view of `owner` with the box's shape; writing to it changes the model.
        owner: The parameter or buffer. A gated MLP's weight owns two shards, gate and up.
        replica_id: All zeros on exactly one of the ranks that hold this box.
        padded: Whether the first axis may be longer under another layout, as a vocabulary is.
    """

    key: str
    global_shape: tuple[int, ...]
    box: Box
    stacked_axes: int
    tensor: torch.Tensor
    owner: torch.Tensor
    replica_id: tuple[int, ...]
    padded: bool


def sharded_state_dicts(model: Model, groups: ProcessGroupCollection) -> list[dict[str, Any]]:
    """Each chunk's `sharded_state_dict`."""
    with groups.activate():
        return [
            unwrap(chunk).sharded_state_dict(metadata={"dp_cp_group": groups.dp_cp})
            for chunk in chunks_of(model)
        ]


def model_shards(model: Model, groups: ProcessGroupCollection) -> list[Shard]:
    """This rank's parameters and persistent buffers. Tied weights share a key.

    The keys are the same with Transformer Engine's layers and with torch's.
    """
    shards = list(shards_in(sharded_state_dicts(model, groups)))
    keys = canonical_keys(shard.key for shard in shards)
    return [attrs.evolve(shard, key=keys[shard.key]) for shard in shards]


def shards_in(value: Any, owner: torch.Tensor | None = None) -> Iterator[Shard]:
    """The sharded tensors in a nested sharded state dict. Everything else is passed over."""
    if isinstance(value, ShardedTensorFactory):
        yield from shards_in(value.build(), value.data)
    elif isinstance(value, ShardedTensor):
        yield _shard(value, value.data if owner is None else owner)
    elif isinstance(value, Mapping | list | tuple):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from shards_in(item, owner)


def _shard(sharded: Any, owner: torch.Tensor) -> Shard:
    if sharded.data.untyped_storage().data_ptr() != owner.untyped_storage().data_ptr():
        raise ConfigError(
            f"{sharded.key} is stored in another form than it is saved in, as the legacy "
            "GroupedMLP does. Build the layers with pgkit.training.gpt_layer_spec."
        )
    stacked = sharded.prepend_axis_num
    replica = sharded.replica_id
    return Shard(
        key=sharded.key,
        global_shape=tuple(sharded.global_shape),
        box=Box(tuple(sharded.global_offset), (1,) * stacked + tuple(sharded.local_shape)),
        stacked_axes=stacked,
        tensor=sharded.data.detach()[(None,) * stacked],
        owner=owner,
        replica_id=(replica,) if isinstance(replica, int) else tuple(replica),
        padded=sharded.allow_shape_mismatch,
    )
