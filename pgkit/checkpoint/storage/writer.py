"""A `torch.distributed.checkpoint` writer that checksums what it writes, and copies nothing."""

import contextlib
import functools
import io
import os
import threading
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch.distributed.checkpoint import ChunkStorageMetadata, FileSystemWriter, SavePlan, WriteItem
from torch.distributed.checkpoint.metadata import MetadataIndex, StorageMeta, TensorProperties
from torch.distributed.checkpoint.planner import TensorWriteData, WriteItemType
from torch.distributed.checkpoint.storage import WriteResult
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


class Written(NamedTuple):
    """One rank's file, as torch's index and pgkit's record describe it."""

    file: str
    plan: SavePlan
    results: list[WriteResult]
    blocks: list[FileBlock]


class ChecksumWriter(FileSystemWriter):
    """Writes one file, `name`, that torch's own reader can read."""

    def __init__(self, folder: Path, name: str, cancelled: threading.Event) -> None:
        super().__init__(folder)
        self.name, self._cancelled = name, cancelled

    def storage_meta(self) -> StorageMeta:
        """torch's would record the path of the hidden folder."""
        return StorageMeta(save_id=self.save_id)

    def write_parts(self, parts: Iterable[Part]) -> Written:
        path = Path(self.path) / self.name
        try:
            with path.open("xb") as file:
                written = self._write(file, parts)
                file.flush()
                os.fsync(file.fileno())
        except OSError as error:
            hint = "" if path.parent.exists() else " All ranks must see the same file system."
            raise CheckpointError(f"Could not write {path}: {error.strerror}.{hint}") from error
        return written

    def _write(self, file: io.BufferedWriter, parts: Iterable[Part]) -> Written:
        items, results, blocks, offset, handed_over = [], [], [], 0, 0
        for item, pieces in (each for part in parts for each in _items_of(part)):
            if self._cancelled.is_set():
                raise CheckpointError("The save was abandoned, as its collection was aborted.")
            digest = xxh3_64()
            for piece in pieces:
                digest.update(piece)
                file.write(piece)
            length = sum(map(len, pieces))
            items.append(item)
            blocks.append(FileBlock(length, digest.hexdigest(), len(pieces[0])))
            results.append(WriteResult(item.index, length, storage_info(self.name, offset, length)))
            offset += length
            if offset - handed_over >= _WRITEBACK_BYTES:
                _start_writeback(file, handed_over, offset - handed_over)
                handed_over = offset
        return Written(self.name, SavePlan(items), results, blocks)


def _items_of(part: Part) -> Iterator[tuple[WriteItem, tuple[bytes | memoryview, ...]]]:
    """Each item, with its bytes in pieces. The first piece is what comes before the data."""
    if not isinstance(part, Shard):
        key, data = part
        yield WriteItem(MetadataIndex(key), WriteItemType.BYTE_IO), (b"", data)
        return
    properties, size = TensorProperties(part.tensor.dtype), torch.Size(part.global_shape)
    for box in split_box(part.box, CHUNK_BYTES // part.tensor.itemsize):
        index, values = MetadataIndex(part.key, box.offset), part.tensor[box.slices_in(part.box)]
        chunk = ChunkStorageMetadata(torch.Size(box.offset), torch.Size(box.shape))
        described = TensorWriteData(chunk, properties, size)
        item = WriteItem(index, WriteItemType.SHARD, tensor_data=described)
        before, after = _frame(values.dtype, values.shape)
        yield item, (before, bytes_of(values.contiguous().cpu()), after)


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
