"""Which ranks hold which parts of which tensors, on one side of a move. Pure."""

import json
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

import attrs

from pgkit.tensors.box import Box
from pgkit.tensors.index import BoxIndex

Ranks = tuple[int, ...]


@attrs.frozen(cache_hash=True)
class Block:
    """A `Shard` without its data. Replicas hold equal blocks."""

    key: str
    global_shape: tuple[int, ...]
    box: Box
    dtype: str
    itemsize: int
    padded: bool = False

    @property
    def nbytes(self) -> int:
        return self.box.numel * self.itemsize

    @property
    def place(self) -> tuple[object, ...]:
        """Its fields as plain values, which sort and serialise."""
        box = self.box
        whole = self.global_shape
        return self.key, whole, box.offset, box.shape, self.dtype, self.itemsize, self.padded


def pack_blocks(blocks: Iterable[Block]) -> bytes:
    """The same bytes on every rank that holds the same blocks."""
    return json.dumps(sorted({block.place for block in blocks})).encode()


def unpack_blocks(data: bytes) -> list[Block]:
    return [
        Block(key, tuple(global_shape), Box(tuple(offset), tuple(shape)), *rest)
        for key, global_shape, offset, shape, *rest in json.loads(data)
    ]


class Holdings:
    """Built from `(ranks, the blocks that each of them holds)`, so replicas are listed once."""

    def __init__(self, inventories: Iterable[tuple[Sequence[int], Iterable[Block]]]) -> None:
        listed_in: dict[Block, list[int]] = defaultdict(list)
        ranks_of = []
        for number, (ranks, blocks) in enumerate(inventories):
            ranks_of.append(ranks)
            for block in dict.fromkeys(blocks):
                listed_in[block].append(number)
        distinct = dict.fromkeys(map(tuple, listed_in.values()))
        position = {numbers: index for index, numbers in enumerate(distinct)}
        self.replica_sets: list[Ranks] = [
            tuple(sorted({rank for number in numbers for rank in ranks_of[number]}))
            for numbers in distinct
        ]
        self.replica_set_of = {block: position[tuple(at)] for block, at in listed_in.items()}
        self.shapes: dict[str, set[tuple[int, ...]]] = defaultdict(set)
        self.padded_keys = {block.key for block in listed_in if block.padded}
        self._blocks: dict[tuple[str, int], list[Block]] = defaultdict(list)
        self._indexes: dict[tuple[str, int], BoxIndex] = {}
        for block in listed_in:
            self.shapes[block.key].add(block.global_shape)
            self._blocks[block.key, len(block.global_shape)].append(block)

    def overlapping(self, key: str, box: Box) -> Iterator[tuple[Block, Box]]:
        """Each block of `key` that has elements of `box`, and those elements."""
        blocks = self._blocks[tensor := (key, len(box.shape))]
        if tensor not in self._indexes:
            self._indexes[tensor] = BoxIndex([block.box for block in blocks])
        return ((blocks[at], shared) for at, shared in self._indexes[tensor].overlapping(box))
