"""Match a rank's tensors with those in a checkpoint, and plan the reads."""

import functools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch.distributed.checkpoint.metadata import MetadataIndex

from pgkit.checkpoint.storage.errors import CheckpointError
from pgkit.checkpoint.storage.reader import CheckingReader, Read
from pgkit.checkpoint.vocabulary import HEAD_PREFIX, RowMatch, StoredVocabulary, weight_key
from pgkit.tensors.aliases import match_keys
from pgkit.tensors.box import Box
from pgkit.tensors.coded import Coded
from pgkit.tensors.index import BoxIndex
from pgkit.tensors.optimizer import MASTER_PREFIX, weight_name
from pgkit.tensors.shard import Shard


class _Source(NamedTuple):
    """Where a shard is stored: one read for each chunk that it overlaps.

    Attributes:
        written: The part of the shard that the load writes, if any.
        padded: Whether all that is not read of that part is padding, which becomes zero.
    """

    shard: Shard
    reads: list[Read]
    written: Box | None
    padded: bool


class ShardsPlanner:
    """Collects the shards to fill, and the stored chunks that each is read from.

    Args:
        reader: The checkpoint.
        strict: Whether to refuse another vocabulary or head. Else what it lacks stays as it is.
        vocab_size: The real size of the vocabulary, for a side that does not know it.

    Attributes:
        missing: What is not stored: a key, one layer or expert of a key, or some of its rows.
        unexpected: The stored rows of a larger vocabulary.
        without_state: The weights, by `weight_name`, whose moments are not loaded.
    """

    def __init__(
        self, reader: CheckingReader, *, strict: bool, vocab_size: int | None = None
    ) -> None:
        self._reader, self._strict = reader, strict
        are_zero = functools.cache(functools.partial(_are_zero, reader))
        self._vocabulary = StoredVocabulary(reader, vocab_size, are_zero, strict=strict)
        self._sources: list[_Source] = []
        self._state: list[_Source] = []
        self._indexes: dict[str, BoxIndex] = {}
        self.missing: set[str] = set()
        self.unexpected: set[str] = set()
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
                    self._state.append(source)
            elif source := self._first_of(shard, [stored.get(shard.key, shard.key)]):
                moments.append(source)
            else:
                self.without_state.add(_weight_of(shard))
        self._state += [s for s in moments if _weight_of(s.shard) not in self.without_state]

    def reads(self) -> list[Read]:
        return [read for source in (*self._sources, *self._state) for read in source.reads]

    def fill_weights(self) -> None:
        self._fill(self._sources)

    def fill_optimizer_state(self) -> None:
        """State in fp16 is rounded anew whenever another tensor's pieces come between its own."""
        by_owner: dict[int | None, list[_Source]] = defaultdict(list)
        for source in self._state:
            owner = source.shard.owner
            by_owner[id(owner) if isinstance(owner, Coded) else None].append(source)
        for sources in by_owner.values():
            self._fill(sources)

    def _fill(self, sources: Sequence[_Source]) -> None:
        for source in sources:
            if source.padded:  # the stored rows do not fill it
                source.shard.tensor.zero_()
        self._reader.fill(read for source in sources for read in source.reads)

    def filled(self) -> list[tuple[Shard, Box]]:
        """Each weight that the load writes to, and the part that it writes."""
        return [(source.shard, source.written) for source in self._sources if source.written]

    def _first_of(self, shard: Shard, keys: Sequence[str]) -> _Source | None:
        for key in keys:
            if key in self._reader.tensors and (source := self._source(shard, key)):
                return source
        index = list(shard.box.offset[: shard.stacked_axes])
        self.missing.add(f"{key}{index}" if index and key in self._reader.tensors else key)
        return None

    def _source(self, shard: Shard, key: str) -> _Source | None:
        """`None` if the key is stored for other layers only or, if not strict, another head."""
        stored = self._reader.tensors[key]
        shape = tuple(stored.size)
        if shard.tensor.is_meta:
            raise CheckpointError(f"{key} is on the meta device. Give it memory before loading.")
        rows = None
        if self._is_vocabulary(shard, key):
            rows = self._vocabulary.match(shard, key)
        elif shape != shard.global_shape:
            if not self._strict and weight_key(key).startswith(HEAD_PREFIX):
                return None
            raise CheckpointError(
                f"{key} in {self._reader.folder} has shape {shape}, but here it has "
                f"{shard.global_shape}. Build the model as it was saved."
            )
        saved, own = stored.properties.dtype, shard.tensor.dtype
        if saved != own and not (saved.is_floating_point and own.is_floating_point):
            raise CheckpointError(
                f"{key} in {self._reader.folder} is {saved}, but here it is {own}. Make them agree."
            )
        wanted: Box | None = shard.box
        if rows:
            wanted = shard.box.intersect(Box.whole(shape).along(shard.stacked_axes, 0, min(rows)))
            self._note_other_rows(key, rows)
        reads = list(self._reads_of(shard, key, wanted)) if wanted else []
        if wanted and sum(read.part.numel for read in reads) < wanted.numel:
            return None
        padded = rows is not None and rows.saved >= rows.own
        return _Source(shard, reads, shard.box if padded else wanted, padded)

    def _reads_of(self, shard: Shard, key: str, wanted: Box) -> Iterator[Read]:
        chunks = self._index(key)
        for number, part in chunks.overlapping(wanted):
            chunk, target = chunks.boxes[number], shard.tensor[part.slices_in(shard.box)]
            yield Read(MetadataIndex(key, chunk.offset), chunk, part, target)

    def _note_other_rows(self, key: str, rows: RowMatch) -> None:
        if rows.saved != rows.own:
            found = self.missing if rows.saved < rows.own else self.unexpected
            found.add(f"{weight_key(key)}[{min(rows)}:{max(rows)}]")

    def _index(self, key: str) -> BoxIndex:
        if key not in self._indexes:
            self._indexes[key] = BoxIndex(self._reader.chunks(key))
        return self._indexes[key]

    def _is_vocabulary(self, shard: Shard, key: str) -> bool:
        """Whether both sides may pad its rows, and agree on its other axes."""
        saved, own = tuple(self._reader.tensors[key].size), shard.global_shape
        axis = shard.stacked_axes
        if not (shard.padded and len(saved) == len(own) > axis):
            return False
        others_agree = (saved[:axis], saved[axis + 1 :]) == (own[:axis], own[axis + 1 :])
        return others_agree and self._vocabulary.may_be_padded(key)


def _are_zero(reader: CheckingReader, key: str, axis: int, start: int) -> bool:
    """Whether the stored rows from `start` on are. The last row is read first, and often tells."""
    stored = reader.tensors[key]
    shape = tuple(stored.size)
    for first in (shape[axis] - 1, start):
        box = Box.whole(shape).along(axis, first, shape[axis] - first)
        rows = torch.ones(box.shape, dtype=stored.properties.dtype, device="cpu")
        planner = ShardsPlanner(reader, strict=True)
        shard = Shard(key, shape, box, axis, rows, rows, (0,), padded=False)
        planner.add_weights([shard], from_masters=False)
        reader.check_items(read.item for read in planner.reads())
        reader.fill(planner.reads())
        if rows.any():
            return False
    return True


def _weight_of(state: Shard) -> str:
    return weight_key(weight_name(state))
