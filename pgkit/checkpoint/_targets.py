"""Match a rank's tensors with those in a checkpoint, and plan the reads."""

from collections import defaultdict
from collections.abc import Sequence

import torch
from torch.distributed.checkpoint import (
    ChunkStorageMetadata,
    DefaultLoadPlanner,
    LoadPlan,
    ReadItem,
)
from torch.distributed.checkpoint.planner_helpers import create_read_items_for_chunk_list

from pgkit.checkpoint._directory import INDEX_FILE
from pgkit.checkpoint._errors import CheckpointError, damaged
from pgkit.checkpoint._plan import is_padding
from pgkit.checkpoint._reader import CheckingReader
from pgkit.shards.aliases import match_keys
from pgkit.shards.box import Box
from pgkit.shards.coverage import tiling_fault
from pgkit.shards.model import Shard
from pgkit.shards.optimizer import MASTER_PREFIX


class ShardsPlanner(DefaultLoadPlanner):
    """Collects the shards to fill, by the stored key that each is read from.

    Args:
        reader: The checkpoint.
        tp: The present TP size, by which padding is told from another vocabulary; or `None` to
            take any number of rows where the shard allows that.
    """

    def __init__(self, reader: CheckingReader, tp: int | None) -> None:
        super().__init__()
        self._reader, self._tp = reader, tp
        self._shards: dict[str, list[Shard]] = defaultdict(list)
        self._longer: list[Shard] = []
        self.missing: set[str] = set()

    def add_weights(self, shards: Sequence[Shard], *, from_masters: bool) -> None:
        """With `from_masters`, an fp32 model takes up a 16-bit run at its full precision."""
        stored = match_keys((shard.key for shard in shards), self._reader.tensors)
        for shard in shards:
            key = stored.get(shard.key, shard.key)
            master = f"{MASTER_PREFIX}{key}"
            exact = from_masters and shard.tensor.dtype == torch.float32
            self._add(shard, master if exact and master in self._reader.tensors else key)

    def add_optimizer_state(self, shards: Sequence[Shard]) -> None:
        keys = {key for s in shards for key in (s.key, s.key.removeprefix(MASTER_PREFIX))}
        stored = match_keys(keys, self._reader.tensors)
        for shard in shards:
            # Weights that were saved in fp32 are their own masters.
            key = shard.key if shard.key in stored else shard.key.removeprefix(MASTER_PREFIX)
            self._add(shard, stored.get(key, key))

    def create_local_plan(self) -> LoadPlan:
        items = []
        for key, shards in self._shards.items():
            chunks = [
                ChunkStorageMetadata(torch.Size(shard.box.offset), torch.Size(shard.box.shape))
                for shard in shards
            ]
            items += create_read_items_for_chunk_list(key, self._reader.tensors[key], chunks)
        return LoadPlan([item for item in items if item.lengths.numel()])

    def resolve_tensor(self, read_item: ReadItem) -> torch.Tensor:
        assert read_item.dest_index.index is not None
        shard = self._shards[read_item.dest_index.fqn][read_item.dest_index.index]
        part = Box(tuple(read_item.dest_offsets), tuple(read_item.lengths))
        return shard.tensor[part.slices_in(Box.whole(shard.box.shape))]

    def zero_padding(self) -> None:
        """Call it before reading: it clears the shards that the stored rows do not fill."""
        for shard in self._longer:
            shard.tensor.zero_()

    def _add(self, shard: Shard, key: str) -> None:
        stored = self._reader.tensors.get(key)
        if stored is None:
            self.missing.add(key)
            return
        where, shape = f"{key} in {self._reader.folder}", tuple(stored.size)
        if shard.tensor.is_meta:
            raise CheckpointError(f"{key} is on the meta device. Give it memory before loading.")
        if shape != shard.global_shape:
            self._require_padding(shard, key, where)
            self._longer.append(shard)
        saved, own = stored.properties.dtype, shard.tensor.dtype
        if saved != own and not (saved.is_floating_point and own.is_floating_point):
            raise CheckpointError(f"{where} is {saved}, but here it is {own}. Make them agree.")
        if self._reader.record is None and key not in self._shards:
            boxes = (Box(tuple(chunk.offsets), tuple(chunk.sizes)) for chunk in stored.chunks)
            if fault := tiling_fault(shape, boxes):
                raise damaged(self._reader.folder / INDEX_FILE, f"is wrong about {key}: {fault}")
        self._shards[key].append(shard)

    def _require_padding(self, shard: Shard, key: str, where: str) -> None:
        stored, record, axis = self._reader.tensors[key], self._reader.record, shard.stacked_axes
        saved, own = tuple(stored.size), shard.global_shape
        problem = f"{where} has shape {saved}, but here it has {own}."
        others_agree = (saved[:axis], saved[axis + 1 :]) == (own[:axis], own[axis + 1 :])
        if not (shard.padded and len(saved) == len(own) and others_agree):
            raise CheckpointError(f"{problem} Build the model as it was saved.")
        saved_tp = record.layout.tp if record else len({c.offsets[axis] for c in stored.chunks})
        if self._tp and not is_padding((saved[axis], saved_tp), (own[axis], self._tp)):
            raise CheckpointError(
                f"{problem} Padding for TP {saved_tp} and TP {self._tp} does not explain that. To "
                "cut it or fill it with zeros all the same, pass strict=False."
            )
