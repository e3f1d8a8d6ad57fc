"""The shards of a model whose parameters are `DTensor`s, as under torch's FSDP2.

Megatron's modules declare a `DTensor` wrongly unless it is split evenly over all of `dp_cp`. So
they are shown tensors of the whole shape with no memory, and what they declare is then cut to the
part that this rank holds.
"""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from typing import NoReturn

import attrs
import torch
from torch import Tensor
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor

from pgkit.errors import ConfigError
from pgkit.tensors.box import Box
from pgkit.tensors.flat import boxes_of_range
from pgkit.tensors.shard import Shard
from pgkit.upstream.torch.internals import own_tensor_tables


def is_distributed(value: object) -> bool:
    return isinstance(value, DTensor)


def local(tensor: Tensor) -> Tensor:
    """The memory that this rank holds of any tensor."""
    return tensor.to_local().detach() if isinstance(tensor, DTensor) else tensor


def identity(tensor: Tensor) -> int:
    """The same for a tensor and its aliases. A `DTensor` has no address."""
    return id(tensor) if isinstance(tensor, DTensor) else tensor.data_ptr()


def require_undistributed(chunk: torch.nn.Module) -> None:
    if any(map(is_distributed, chunk.parameters())) or any(_fully_sharded([chunk])):
        raise ConfigError(
            "The model is under torch's FSDP2 or has DTensors, which only save_checkpoint and "
            "load_checkpoint take. Use an unwrapped model, and carry the weights in a checkpoint."
        )


@contextlib.contextmanager
def shown_whole(chunks: list[torch.nn.Module]) -> Iterator[Callable[[Shard], Shard]]:
    """Put a stand-in in each `DTensor`'s place. It yields what cuts a shard of one to size."""
    for module in _fully_sharded(chunks):
        module.reshard()  # a forward pass may have left gathered copies in the parameters' places
    tables = (t for chunk in chunks for each in chunk.modules() for t in own_tensor_tables(each))
    places = [(t, name, v) for t in tables for name, v in t.items() if isinstance(v, DTensor)]
    stand_ins = {id(tensor): _stand_in(tensor) for *_, tensor in places}
    real = {id(stand_ins[id(tensor)]): tensor for *_, tensor in places}

    def cut(shard: Shard) -> Shard:
        return _own_part(shard, real[id(shard.owner)]) if id(shard.owner) in real else shard

    try:
        for table, name, tensor in places:
            table[name] = stand_ins[id(tensor)]
        yield cut
    finally:
        for table, name, tensor in places:
            table[name] = tensor


def _fully_sharded(chunks: Iterable[torch.nn.Module]) -> list[FSDPModule]:
    return [each for chunk in chunks for each in chunk.modules() if isinstance(each, FSDPModule)]


def _stand_in(tensor: DTensor) -> Tensor:
    whole = torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")
    whole = torch.nn.Parameter(whole, tensor.requires_grad)
    vars(whole).update(vars(tensor))  # Megatron's marks
    return whole


def _own_part(shard: Shard, tensor: DTensor) -> Shard:
    """It is empty if this rank holds none of `shard`, so that all ranks know the same keys."""
    declared, (held, copy) = _box_in_owner(shard), _held_box(shard.key, tensor)
    empty = (0,) * tensor.dim()
    part = declared.intersect(held)
    view = local(tensor)[(part.slices_in(held) if part else Box.whole(empty).slices)]
    inside = part.within(declared.offset) if part else Box.whole(empty)
    box = shard.box
    for axis, (start, length) in enumerate(
        zip(inside.offset, inside.shape, strict=True), shard.stacked_axes
    ):
        box = box.along(axis, box.offset[axis] + start, length)
    # The first place tells a tied weight's copy. The others count ranks that FSDP may split over.
    replica_id = (*shard.replica_id[:-1][:1], *copy)
    stacked = view[(None,) * shard.stacked_axes]
    return attrs.evolve(shard, box=box, tensor=stacked, owner=tensor, replica_id=replica_id or (0,))


def _box_in_owner(shard: Shard) -> Box:
    owner, (*_, view) = shard.owner, shard.unstacked()
    if view.untyped_storage() is not owner.untyped_storage() or view.stride() != owner.stride():
        _refuse(shard.key, "is saved in another shape than its parameter has")
    first = int(view.storage_offset())
    corner = boxes_of_range(tuple(owner.shape), first, first + 1)
    return Box(corner[0].offset if corner else (0,) * owner.dim(), tuple(view.shape))


def _held_box(key: str, tensor: DTensor) -> tuple[Box, list[int]]:
    """This rank's box, and its place along each axis of the mesh that holds copies."""
    place = tensor.device_mesh.get_coordinate()
    if place is None or any(placement.is_partial() for placement in tensor.placements):
        _refuse(key, f"has placements {tensor.placements} on {tensor.device_mesh}")
    chunks = tensor.__create_chunk_list__()
    if len(chunks) != 1 or chunks[0].sizes != local(tensor).shape:
        _refuse(key, f"has placements {tensor.placements}, which leave this rank several boxes")
    copy = [at for at, how in zip(place, tensor.placements, strict=True) if how.is_replicate()]
    return Box(tuple(chunks[0].offsets), tuple(chunks[0].sizes)), copy


def _refuse(key: str, fault: str) -> NoReturn:
    raise ConfigError(
        f"{key} is a DTensor that {fault}, so a checkpoint cannot hold it. Leave it out of FSDP2, "
        "with fully_shard(ignored_params=...)."
    )
