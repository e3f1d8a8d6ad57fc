"""A `torch.distributed.checkpoint` planner and writer that checksum and copy nothing."""

import contextlib
import functools
import io
import os
import threading
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from torch.distributed.checkpoint import (
    ChunkStorageMetadata,
    DefaultSavePlanner,
    FileSystemWriter,
    SavePlan,
    SavePlanner,
    WriteItem,
)
from torch.distributed.checkpoint.metadata import MetadataIndex, StorageMeta, TensorProperties
from torch.distributed.checkpoint.planner import TensorWriteData, WriteItemType
from torch.distributed.checkpoint.storage import WriteResult
from torch.futures import Future
from xxhash import xxh3_64

from pgkit.checkpoint.storage.errors import CheckpointError
from pgkit.checkpoint.storage.record import FileBlock
from pgkit.tensors.flat import split_box
from pgkit.tensors.shard import Shard
from pgkit.upstream.megatron.dist_checkpoint import storage_info

# A chunk is what passes through host memory at once, and what a reader checks as a whole.
CHUNK_BYTES = 16 << 20
_WRITEBACK_BYTES = 4 << 20

Part = Shard | tuple[str, bytes]  # a tensor's box, or an object's key and bytes


def bytes_of(tensor: torch.Tensor) -> memoryview:
    """The memory of a contiguous CPU tensor."""
    flat = tensor.as_strided((tensor.numel(),), (1,))
    return flat.view(torch.uint8).numpy().data


class PartsPlanner(DefaultSavePlanner):
    """Plans the parts that this rank was given."""

    def __init__(self, parts: Iterable[Part]) -> None:
        super().__init__()
        self._items: list[WriteItem] = []
        self._data: dict[MetadataIndex, torch.Tensor | io.BytesIO] = {}
        for part in parts:
            if isinstance(part, Shard):
                self._add_chunks(part)
            else:
                self._items.append(WriteItem(MetadataIndex(part[0]), WriteItemType.BYTE_IO))
                self._data[MetadataIndex(part[0])] = io.BytesIO(part[1])

    def create_local_plan(self) -> SavePlan:
        return SavePlan(self._items)

    def resolve_data(self, write_item: WriteItem) -> torch.Tensor | io.BytesIO:
        return self._data[write_item.index]

    def _add_chunks(self, shard: Shard) -> None:
        properties, size = TensorProperties(shard.tensor.dtype), torch.Size(shard.global_shape)
        for box in split_box(shard.box, CHUNK_BYTES // shard.tensor.itemsize):
            index = MetadataIndex(shard.key, box.offset)
            chunk = ChunkStorageMetadata(torch.Size(box.offset), torch.Size(box.shape))
            described = TensorWriteData(chunk, properties, size)
            self._items.append(WriteItem(index, WriteItemType.SHARD, tensor_data=described))
            self._data[index] = shard.tensor[box.slices_in(shard.box)]


class ChecksumWriter(FileSystemWriter):
    """Writes one file, `name`, that torch's own reader can read, and keeps its `blocks`."""

    def __init__(self, folder: Path, name: str, cancelled: threading.Event) -> None:
        super().__init__(folder)
        self.name, self.blocks = name, list[FileBlock]()
        self._cancelled = cancelled

    def storage_meta(self) -> StorageMeta:
        """torch's would record the path of the hidden folder."""
        return StorageMeta(save_id=self.save_id)

    def write_data(self, plan: SavePlan, planner: SavePlanner) -> Future[list[WriteResult]]:
        path = Path(self.path) / self.name
        done: Future[list[WriteResult]] = Future()
        try:
            with path.open("xb") as file:
                done.set_result(self._write_items(file, plan, planner))
                file.flush()
                os.fsync(file.fileno())
        except OSError as error:
            hint = "" if path.parent.exists() else " All ranks must see the same file system."
            raise CheckpointError(f"Could not write {path}: {error.strerror}.{hint}") from error
        return done

    def _write_items(
        self, file: io.BufferedWriter, plan: SavePlan, planner: SavePlanner
    ) -> list[WriteResult]:
        results, offset, handed_over = [], 0, 0
        for item in plan.items:
            if self._cancelled.is_set():
                raise CheckpointError("The save was abandoned, as its collection was aborted.")
            pieces, digest = _pieces(planner.resolve_data(item)), xxh3_64()
            for piece in pieces:
                digest.update(piece)
                file.write(piece)
            length = sum(map(len, pieces))
            self.blocks.append(FileBlock(length, digest.hexdigest(), len(pieces[0])))
            results.append(WriteResult(item.index, length, storage_info(self.name, offset, length)))
            offset += length
            if offset - handed_over >= _WRITEBACK_BYTES:
                _start_writeback(file, handed_over, offset - handed_over)
                handed_over = offset
        return results


def _pieces(data: torch.Tensor | io.BytesIO) -> tuple[bytes, bytes | memoryview, bytes]:
    if isinstance(data, io.BytesIO):
        return b"", data.getvalue(), b""
    before, after = _frame(data.dtype, data.shape)
    return before, bytes_of(data.contiguous().cpu()), after


def _start_writeback(file: io.BufferedWriter, offset: int, length: int) -> None:
    """Keep the disk busy while the rest is hashed, rather than leave it all to fsync."""
    with contextlib.suppress(AttributeError, OSError):  # only a hint, and macOS lacks it
        os.posix_fadvise(file.fileno(), offset, length, os.POSIX_FADV_DONTNEED)


class _Frame:
    """A file that keeps what is written before and after the gap that is left for the elements."""

    def __init__(self) -> None:
        self.sides = [io.BytesIO(), io.BytesIO()]
        self._side = self.sides[0]

    def write(self, data: bytes) -> int:
        return self._side.write(data)

    def seek(self, offset: int, whence: int) -> None:
        self._side = self.sides[1]

    def flush(self) -> None:
        pass


@functools.lru_cache(maxsize=4096)
def _frame(dtype: torch.dtype, shape: torch.Size) -> tuple[bytes, bytes]:
    """What `torch.save` puts around the elements of such a tensor.

    Calling it on the data would save a view's whole storage, and spend longer on a CRC that
    nothing reads than on the write.
    """
    frame: Any = _Frame()
    with torch.serialization.skip_data():
        torch.save(torch.empty(shape, dtype=dtype, device="cpu"), frame)
    return frame.sides[0].getvalue(), frame.sides[1].getvalue()
