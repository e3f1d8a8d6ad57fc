"""Match a rank's tensors with those in a checkpoint, and plan the reads."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch.distributed.checkpoint import DefaultLoadPlanner, LoadPlan, ReadItem
from torch.distributed.checkpoint.metadata import MetadataIndex
from torch.distributed.checkpoint.planner import LoadItemType

from pgkit._core.shards.aliases import match_keys
from pgkit._core.shards.box import Box
from pgkit._core.shards.coverage import tiling_fault
from pgkit._core.shards.index import BoxIndex
from pgkit._core.shards.optimizer import MASTER_PREFIX, PREFIX, weight_name
from pgkit._core.shards.shard import Shard
from pgkit._core.storage.directory import INDEX_FILE
from pgkit._core.storage.errors import CheckpointError, damaged
from pgkit._core.storage.reader import CheckingReader
from pgkit.checkpoint._plan import is_padding


class _Reads(NamedTuple):
    """Where a shard is stored: each chunk of `key` that it overlaps, by number, and the overlap."""

    shard: Shard
    key: str
    overlaps: list[tuple[int, Box]]
    padded: bool


class ShardsPlanner(DefaultLoadPlanner):
    """Collects the shards to fill, and the stored chunks that each is read from.

    Args:
        reader: The checkpoint.
        tp: The present TP size, by which padding is told from another vocabulary.
        strict: Whether rows that are not stored must be padding. Else they stay as they are.
        any_padding: Whether a strict load takes any difference in rows for padding.

    Attributes:
        missing: What is not stored: a key, or one layer or expert of a key.
        without_state: The weights, by `weight_name`, whose moments are not loaded.
    """

    def __init__(self, reader: CheckingReader, tp: int, *, strict: bool, any_padding: bool) -> None:
        super().__init__()
        self._reader, self._tp, self._strict, self._any_padding = reader, tp, strict, any_padding
        self._sources: list[_Reads] = []
        self._indexes: dict[str, BoxIndex] = {}
        self.missing: set[str] = set()
        self.without_state: set[str] = set()

    def add_weights(self, shards: Sequence[Shard], *, from_masters: bool) -> None:
        """With `from_masters`, an fp32 model takes up a 16-bit run at its full precision."""
        stored = match_keys((shard.key for shard in shards), self._reader.tensors)
        for shard in shards:
            key = stored.get(shard.key, shard.key)
            exact = from_masters and shard.tensor.dtype == torch.float32
            if source := self._first_of(shard, [MASTER_PREFIX + key, key] if exact else [key]):
                self._sources.append(source)

    def add_optimizer_state(self, shards: Sequence[Shard]) -> None:
        """A weight gets all of its moments, or none."""
        keys = {key for s in shards for key in (s.key, s.key.removeprefix(MASTER_PREFIX))}
        stored = match_keys(keys, self._reader.tensors)
        moments = []
        for shard in shards:
            if shard.key.startswith(MASTER_PREFIX):
                # Weights that were saved in fp32, or frozen, are their own masters.
                names = (shard.key, shard.key.removeprefix(MASTER_PREFIX))
                if source := self._first_of(shard, [stored.get(name, name) for name in names]):
                    self._sources.append(source)
            elif source := self._first_of(shard, [stored.get(shard.key, shard.key)]):
                moments.append(source)
            else:
                self.without_state.add(_weight_of(shard))
        self._sources += [s for s in moments if _weight_of(s.shard) not in self.without_state]

    def create_local_plan(self) -> LoadPlan:
        items = []
        for number, (shard, key, overlaps, _) in enumerate(self._sources):
            chunks = self._reader.tensors[key].chunks
            for at, part in overlaps:
                item = ReadItem(
                    LoadItemType.TENSOR,
                    dest_index=MetadataIndex(key, shard.box.offset, number),
                    dest_offsets=torch.Size(part.within(shard.box.offset).offset),
                    storage_index=MetadataIndex(key, chunks[at].offsets, at),
                    storage_offsets=torch.Size(part.within(chunks[at].offsets).offset),
                    lengths=torch.Size(part.shape),
                )
                items.append(item)
        return LoadPlan(items)

    def resolve_tensor(self, read_item: ReadItem) -> torch.Tensor:
        assert read_item.dest_index.index is not None
        shard = self._sources[read_item.dest_index.index].shard
        part = Box(tuple(read_item.dest_offsets), tuple(read_item.lengths))
        return shard.tensor[part.slices_in(Box.whole(shard.box.shape))]

    def zero_padding(self) -> None:
        """Call it before reading: it clears the shards that the stored rows do not fill."""
        for source in self._sources:
            if source.padded:
                source.shard.tensor.zero_()

    def filled(self) -> list[tuple[Shard, Box]]:
        """Each shard that the load writes to, and the part that it writes."""
        found = []
        for shard, key, _, padded in self._sources:
            stored = Box.whole(tuple(self._reader.tensors[key].size))
            if part := shard.box if padded else shard.box.intersect(stored):
                found.append((shard, part))
        return found

    def _first_of(self, shard: Shard, keys: Sequence[str]) -> _Reads | None:
        for key in keys:
            if key in self._reader.tensors and (source := self._source(shard, key)):
                return source
        index = list(shard.box.offset[: shard.stacked_axes])
        self.missing.add(f"{key}{index}" if key in self._reader.tensors else key)
        return None

    def _source(self, shard: Shard, key: str) -> _Reads | None:
        """`None` if the key is stored for other layers only."""
        stored = self._reader.tensors[key]
        shape = tuple(stored.size)
        if shard.tensor.is_meta:
            raise CheckpointError(f"{key} is on the meta device. Give it memory before loading.")
        padded = shape != shard.global_shape and self._is_padded(shard, key)
        saved, own = stored.properties.dtype, shard.tensor.dtype
        if saved != own and not (saved.is_floating_point and own.is_floating_point):
            raise CheckpointError(
                f"{key} in {self._reader.folder} is {saved}, but here it is {own}. Make them agree."
            )
        overlaps = list(self._index(key).overlapping(shard.box))
        wanted = shard.box.intersect(Box.whole(shape))
        if wanted and sum(part.numel for _, part in overlaps) < wanted.numel:
            return None
        return _Reads(shard, key, overlaps, padded)

    def _index(self, key: str) -> BoxIndex:
        if key not in self._indexes:
            stored = self._reader.tensors[key]
            boxes = [Box(tuple(chunk.offsets), tuple(chunk.sizes)) for chunk in stored.chunks]
            if self._reader.record is None and (fault := tiling_fault(tuple(stored.size), boxes)):
                raise damaged(self._reader.folder / INDEX_FILE, f"is wrong about {key}: {fault}")
            self._indexes[key] = BoxIndex(boxes)
        return self._indexes[key]

    def _is_padded(self, shard: Shard, key: str) -> bool:
        """Whether padding explains the stored shape. It raises if the shape cannot be loaded."""
        stored, record, axis = self._reader.tensors[key], self._reader.record, shard.stacked_axes
        saved, own = tuple(stored.size), shard.global_shape
        problem = f"{key} in {self._reader.folder} has shape {saved}, but here it has {own}."
        others_agree = (saved[:axis], saved[axis + 1 :]) == (own[:axis], own[axis + 1 :])
        if not (shard.padded and len(saved) == len(own) and others_agree):
            raise CheckpointError(f"{problem} Build the model as it was saved.")
        saved_tp = record.layout.tp if record else len({c.offsets[axis] for c in stored.chunks})
        explained = is_padding((saved[axis], saved_tp), (own[axis], self._tp))
        if self._strict and not (explained or self._any_padding):
            raise CheckpointError(
                f"{problem} Padding for TP {saved_tp} and TP {self._tp} does not explain that. To "
                "load the rows that both have, pass strict=False."
            )
        return explained or self._strict


def _weight_of(state: Shard) -> str:
    return weight_name(state).removeprefix(PREFIX).partition(".")[2]
