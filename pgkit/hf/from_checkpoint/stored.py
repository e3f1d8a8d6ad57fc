"""Read one layer's or one expert's rows out of a checkpoint's stacked tensors."""

import functools
from collections.abc import Callable, Iterable

import torch
from torch import Tensor
from torch.distributed.checkpoint.metadata import MetadataIndex

from pgkit.checkpoint.storage.directory import INDEX_FILE
from pgkit.checkpoint.storage.errors import damaged
from pgkit.checkpoint.storage.keys import WITNESS_KEYS, is_optimizer_key
from pgkit.checkpoint.storage.reader import CheckingReader, Read
from pgkit.families.weights import Address, address_of
from pgkit.tensors.aliases import canonical_keys
from pgkit.tensors.box import Box
from pgkit.tensors.index import BoxIndex

Place = tuple[str, tuple[int, ...]]  # a stored key, and which layer or expert of it


class StoredWeights:
    """A checkpoint's weights, by their addresses. Every byte is verified before it is used."""

    def __init__(self, reader: CheckingReader) -> None:
        self.reader = reader
        tensors = reader.tensors
        self.keys = sorted(
            key
            for key in tensors
            if not is_optimizer_key(key, tensors) and key not in WITNESS_KEYS.values()
        )
        self._named = {address_of(name, ()): key for key, name in canonical_keys(self.keys).items()}
        self._chunks = functools.cache(self._index)
        self._verified: set[MetadataIndex] = set()

    def place(self, address: Address) -> Place | None:
        """`None` if nothing is stored for that layer or expert."""
        key, layer, expert = address
        index: tuple[int, ...] = () if expert is None else (expert,)
        if layer is None:
            stored = self._named.get(Address(key))
        elif not (stored := self._named.get(Address(key, layer))):
            stored, index = self._named.get(Address(key)), (layer, *index)
        if stored is None or len(shape := self._shape(stored)) <= len(index):
            return None
        box = _stacked(index, Box.whole(shape[len(index) :]))
        return (stored, index) if any(self._chunks(stored).overlapping(box)) else None

    def shape(self, place: Place) -> tuple[int, ...]:
        return self._shape(place[0])[len(place[1]) :]

    def dtype(self, place: Place) -> torch.dtype:
        return self.reader.tensors[place[0]].properties.dtype

    def read(self, place: Place, box: Box | None = None) -> Tensor:
        """A box of one layer's or expert's tensor. The default is all of it."""
        (key, index), box = place, box or Box.whole(self.shape(place))
        wanted, chunks = _stacked(index, box), self._chunks(key)
        values = torch.empty(wanted.shape, dtype=self.dtype(place), device="cpu")
        reads = []
        for number, part in chunks.overlapping(wanted):
            chunk, target = chunks.boxes[number], values[part.slices_in(wanted)]
            reads.append(Read(MetadataIndex(key, chunk.offset), chunk, part, target))
        if sum(read.part.numel for read in reads) != wanted.numel:
            raise damaged(self.reader.folder / INDEX_FILE, f"does not list all of {key} once")
        items = {read.item for read in reads}
        if self.reader.record:  # `fill` checks Megatron's own
            self.reader.check_items(items - self._verified)
            self._verified |= items
        self.reader.fill(reads)
        return values.view(box.shape)

    def others(self, places: Iterable[Place], ignores: Callable[[str], bool]) -> list[str]:
        """What is stored besides `places`. A bias of zeros is as good as none."""
        taken = set(places)
        stacked = {key: len(index) for key, index in taken}
        found = []
        for key in (key for key in self.keys if not ignores(key)):
            for box in self._chunks(key).boxes:
                index = box.offset[: stacked.get(key, 0)]
                if (key, index) in taken or not box.numel:
                    continue
                if not key.endswith(".bias") or self.read((key, ()), box).any():
                    found.append(f"{key}{list(index)}" if index else key)
        return list(dict.fromkeys(found))

    def _shape(self, key: str) -> tuple[int, ...]:
        return tuple(self.reader.tensors[key].size)

    def _index(self, key: str) -> BoxIndex:
        chunks = self.reader.tensors[key].chunks
        return BoxIndex([Box(tuple(chunk.offsets), tuple(chunk.sizes)) for chunk in chunks])


def _stacked(index: tuple[int, ...], box: Box) -> Box:
    return Box((*index, *box.offset), (1,) * len(index) + box.shape)
