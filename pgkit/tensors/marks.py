"""Honour the marks by which a parameter says that it is split between ranks.

Megatron's gradient reduction and norm follow `tensor_model_parallel` and `allreduce`, but its
default `sharded_state_dict` declares every tensor as a copy that all ranks share.
"""

import re
from collections.abc import Iterator

import attrs
import torch
from torch.distributed import ProcessGroup

from pgkit.collections.collection import ProcessGroupCollection
from pgkit.errors import ConfigError
from pgkit.tensors.shard import Shard
from pgkit.upstream.megatron.declarations import Home

_INDEX = re.compile(r"\b(?:local_)?(layers|experts)\.\d+\.")


def as_marked(shard: Shard, home: Home | None, groups: ProcessGroupCollection) -> list[Shard]:
    """`shard`, or the shards that its owner's marks make of it."""
    if home is None or not shard.owner.dim():
        return [shard]
    if not _is_whole(shard) or _is_placed_by_user(shard, home):
        return [shard]
    roles = vars(groups)  # borrowed groups may have none for experts
    own_expert = (
        not getattr(shard.owner, "allreduce", True)
        and not home.among_experts
        and roles.get("ep") is not None
    )
    parts = [shard]
    group = home.tp_group or roles.get("expt_tp" if own_expert or home.among_experts else "tp")
    marked = getattr(shard.owner, "tensor_model_parallel", False) and home.marks_hold
    if group is not None and marked and group.size() > 1:
        parts = list(_split(shard, group))
    elif group is not None and own_expert:
        parts = [attrs.evolve(shard, replica_id=(0, group.rank(), 0))]
    return [_among_experts(part, groups) for part in parts] if own_expert else parts


def _is_whole(shard: Shard) -> bool:
    stacked = shard.stacked_axes
    return shard.global_shape[stacked:] == shard.box.shape[stacked:] == tuple(shard.owner.shape)


def _is_placed_by_user(shard: Shard, home: Home) -> bool:
    """A user's own declaration may keep ranks' parts apart by key, or along an axis of its own.

    Megatron only turns the numbers of layers and experts in a name into axes, or renumbers them.
    """
    (key, kept), (name, numbers) = (_INDEX.subn(r"\1.", each) for each in (shard.key, home.name))
    return home.declared_by_user and (key, kept + shard.stacked_axes) != (name, numbers)


def _split(shard: Shard, group: ProcessGroup) -> Iterator[Shard]:
    """As in Megatron, the whole is `partition_stride` runs, and each is split over the group."""
    owner: torch.Tensor = shard.owner
    dim, stride = getattr(owner, "partition_dim", -1), getattr(owner, "partition_stride", 1)
    if not -owner.dim() <= dim < owner.dim() or stride < 1 or owner.shape[dim] % stride:
        raise ConfigError(
            f"{shard.key} has shape {tuple(owner.shape)}, partition_dim={dim} and "
            f"partition_stride={stride}. Give one of its axes, and a stride that divides that axis."
        )
    axis, length = shard.stacked_axes + dim % owner.dim(), owner.shape[dim] // stride
    for run in range(stride):
        start = (run * group.size() + group.rank()) * length
        yield attrs.evolve(
            shard,
            global_shape=_with(shard.global_shape, axis, owner.shape[dim] * group.size()),
            box=shard.box.along(axis, start, length),
            tensor=shard.tensor.narrow(axis, run * length, length),
            replica_id=tuple(0 if at == 1 else n for at, n in enumerate(shard.replica_id)),
        )


def _among_experts(shard: Shard, groups: ProcessGroupCollection) -> Shard:
    """The expert-parallel ranks' tensors lie one after another along their first axis."""
    axis = shard.stacked_axes
    rows = shard.global_shape[axis]
    start = groups.ep.rank() * rows + shard.box.offset[axis]
    return attrs.evolve(
        shard,
        global_shape=_with(shard.global_shape, axis, rows * groups.ep.size()),
        box=shard.box.along(axis, start, shard.box.shape[axis]),
        replica_id=(*shard.replica_id[:-1], groups.expt_dp.rank()),
    )


def _with(values: tuple[int, ...], axis: int, value: int) -> tuple[int, ...]:
    return (*values[:axis], value, *values[axis + 1 :])
