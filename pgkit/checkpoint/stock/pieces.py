"""Megatron's optimizer state as boxes of whole tensors, under the keys that pgkit gives them."""

import math
import re
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from torch.distributed.checkpoint import TensorStorageMetadata
from torch.distributed.checkpoint.metadata import MetadataIndex

from pgkit.tensors.box import Box
from pgkit.tensors.flat import boxes_of_range
from pgkit.tensors.optimizer import MASTER_PREFIX, PREFIX

Shape = tuple[int, ...]

STATE_KEY = re.compile(r"(?:chained_\d+\.)*optimizer\.state\.(\w+)\.(.+)")


class StatePiece(NamedTuple):
    """`box` of the state `key`, of the whole `shape`, is the stored `item` from element `first`."""

    key: str
    shape: Shape
    box: Box
    item: MetadataIndex
    first: int


def state_key(name: str, weight: str) -> str:
    """The distributed optimizer calls its master weights `param`."""
    return MASTER_PREFIX + weight if name == "param" else f"{PREFIX}{name}.{weight}"


def pieces_of_run(
    key: str, shape: Shape, outer: Box, item: MetadataIndex, start: int, length: int
) -> Iterator[StatePiece]:
    """`item` holds `length` of the flattened elements of `outer`, and may reach past both ends."""
    first = max(-start, 0)
    for part in boxes_of_range(outer.shape, max(start, 0), min(start + length, outer.numel)):
        offset = tuple(a + b for a, b in zip(outer.offset, part.offset, strict=True))
        yield StatePiece(key, shape, Box(offset, part.shape), item, first)
        first += part.numel


def pieces_by_weight(
    stored: Mapping[str, TensorStorageMetadata], shape_of: Mapping[str, Shape]
) -> Iterator[StatePiece]:
    """The formats that store state under its weight's key.

    The plain optimizer and `fully_reshardable` store it in the weight's shape.
    `fully_sharded_model_space` has one more axis: it stores a grid of the ranks' flattened parts.
    """
    for stored_key, tensor in stored.items():
        if not (found := STATE_KEY.fullmatch(stored_key)):
            continue
        key, size = state_key(found[1], found[2]), tuple(tensor.size)
        shape = shape_of.get(found[2], size)
        is_grid = len(size) == len(shape) + 1
        if is_grid and math.prod(size) != math.prod(shape):
            continue
        for chunk in tensor.chunks:
            item = MetadataIndex(stored_key, chunk.offsets)
            if not is_grid:
                yield StatePiece(key, size, Box(tuple(chunk.offsets), tuple(chunk.sizes)), item, 0)
                continue
            cell = tuple(whole // count for whole, count in zip(shape, size, strict=False))
            outer = Box(tuple(a * b for a, b in zip(chunk.offsets, cell, strict=False)), cell)
            yield from pieces_of_run(key, shape, outer, item, chunk.offsets[-1], chunk.sizes[-1])
