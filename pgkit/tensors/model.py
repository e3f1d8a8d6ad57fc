"""Where each of a rank's tensors lies in the whole model, as Megatron's modules declare it."""

from collections.abc import Iterator, Mapping

import attrs
import torch
from megatron.core.dist_checkpointing.mapping import ShardedTensor, ShardedTensorFactory

from pgkit.collections.collection import ProcessGroupCollection
from pgkit.errors import ConfigError
from pgkit.models.heads import adopt_head
from pgkit.protocols import Model
from pgkit.tensors.aliases import canonical_keys
from pgkit.tensors.box import Box
from pgkit.tensors.fsdp import require_undistributed
from pgkit.tensors.marks import as_marked
from pgkit.tensors.shard import Shard
from pgkit.tensors.vocabulary import Vocabularies
from pgkit.upstream.megatron.declarations import Declared, declared_state, homes_of_marked
from pgkit.upstream.megatron.wrappers import chunks_of, unwrap


def model_shards(model: Model, groups: ProcessGroupCollection) -> list[Shard]:
    """This rank's parameters and persistent buffers. Tied weights share a key.

    The keys are the same with Transformer Engine's layers and with torch's.
    """
    shards: list[Shard] = []
    for chunk in chunks_of(model):
        require_undistributed(chunk)
        module, declared = declared_by(chunk, groups, {"dp_cp_group": groups.dp_cp})
        homes = homes_of_marked(module)
        for shard in map(Vocabularies(module).describe, shards_in(declared.state)):
            shards += as_marked(shard, homes.get(id(shard.owner)), groups)
    keys = canonical_keys(shard.key for shard in shards)
    return [s if keys[s.key] == s.key else attrs.evolve(s, key=keys[s.key]) for s in shards]


def declared_by(
    chunk: torch.nn.Module, groups: ProcessGroupCollection, metadata: Mapping[str, object]
) -> tuple[torch.nn.Module, Declared]:
    """The unwrapped chunk, and its sharded state dict."""
    adopt_head(chunk)
    module = unwrap(chunk)
    with groups.activate():
        return module, declared_state(module, metadata, groups.tp)


def shards_in(value: object, owner: torch.Tensor | None = None) -> Iterator[Shard]:
    """The sharded tensors in a nested sharded state dict. Everything else is passed over."""
    if isinstance(value, ShardedTensorFactory):
        yield from shards_in(value.build(), value.data)
    elif isinstance(value, ShardedTensor):
        yield _shard(value, value.data if owner is None else owner)
    elif isinstance(value, Mapping | list | tuple):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from shards_in(item, owner)


def _shard(sharded: ShardedTensor, owner: torch.Tensor) -> Shard:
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
