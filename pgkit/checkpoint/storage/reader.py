"""Read the files of `torch.distributed.checkpoint`, with checks, and run no stored code."""

import io
import itertools
import json
import zipfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.distributed.checkpoint import TensorStorageMetadata
from torch.distributed.checkpoint.metadata import MetadataIndex
from xxhash import xxh3_64

from pgkit.checkpoint.storage.directory import CONFIG_FILE, INDEX_FILE, iteration_in
from pgkit.checkpoint.storage.errors import CheckpointError, damaged, reading
from pgkit.checkpoint.storage.keys import ALIAS_PREFIX, MARK_ITEM, OPTIMIZER_ITEM
from pgkit.checkpoint.storage.pickles import decode, decode_metadata, decode_settings
from pgkit.checkpoint.storage.record import RECORD_FILE, FileBlock, Record, checksum
from pgkit.checkpoint.storage.writer import bytes_of
from pgkit.tensors.box import Box
from pgkit.tensors.coverage import tiling_fault
from pgkit.upstream.megatron.dist_checkpoint import COMMON_FILE, COMMON_ITEM

_PIECE_BYTES = 256 << 10  # hashed while it is still in the processor's cache


class Read(NamedTuple):
    """`part` of a whole tensor, which lies in its stored `chunk`, is to fill `target`."""

    item: MetadataIndex
    chunk: Box
    part: Box
    target: torch.Tensor


class CheckingReader:
    """One checkpoint folder. `record` is `None` if Megatron wrote it."""

    def __init__(self, folder: Path, allow: Sequence[object] = ()) -> None:
        self.folder, self._allow = folder, allow
        self.record = Record.read(folder) if (folder / RECORD_FILE).exists() else None
        self._blocks: dict[tuple[str, int], FileBlock] = {}
        for name, blocks in self.record.files.items() if self.record else ():
            starts = itertools.accumulate((block.length for block in blocks), initial=0)
            self._blocks.update(zip(((name, start) for start in starts), blocks, strict=False))
        self._require_torch_dist()
        with reading(folder / INDEX_FILE):
            metadata = decode_metadata(self._whole_file(INDEX_FILE))
            self.storage_data = dict(metadata.storage_data)
            self.items = dict(metadata.state_dict_metadata)
        if self.record is None and MARK_ITEM in self.items:
            raise damaged(folder / RECORD_FILE, "is missing")
        if OPTIMIZER_ITEM in self.items:  # only stock Megatron needs these second names
            aliases = {key for key in self.items if key.startswith(ALIAS_PREFIX)}
            self.items = {k: v for k, v in self.items.items() if k not in aliases}
            self.storage_data = {k: v for k, v in self.storage_data.items() if k.fqn not in aliases}
        self.tensors = {k: v for k, v in self.items.items() if isinstance(v, TensorStorageMetadata)}

    def iteration(self) -> int | None:
        return self.record.iteration if self.record else iteration_in(self.folder.name)

    def read_common(self) -> dict[str, Any]:
        """What Megatron keeps unsharded."""
        if self.record is None and COMMON_ITEM in self.items:
            return dict(self.read_settings(COMMON_ITEM))
        path = self.folder / COMMON_FILE
        with reading(path):
            decoder = decode if self.record else decode_settings
            return dict(decoder(self._common_bytes(), str(path), self._allow))

    def check_common(self) -> None:
        if self.record or COMMON_ITEM not in self.items:
            with reading(self.folder / COMMON_FILE):
                self._common_bytes()

    def read_object(self, key: str) -> Any:
        with reading(self.folder / INDEX_FILE):
            return self._decoded(MetadataIndex(key))[0]

    def read_settings(self, key: str) -> Any:
        """An object of stock Megatron's, whose classes are of no use to pgkit."""
        return self._decoded(MetadataIndex(key), decode_settings)[0]

    def read_tensor(self, index: MetadataIndex) -> torch.Tensor:
        """One stored chunk."""
        tensor: torch.Tensor = self._decoded(index)
        return tensor

    def chunks(self, key: str) -> list[Box]:
        """The parts in which a tensor is stored."""
        stored = self.tensors[key]
        boxes = [Box(tuple(chunk.offsets), tuple(chunk.sizes)) for chunk in stored.chunks]
        if self.record is None and (fault := tiling_fault(tuple(stored.size), boxes)):
            raise damaged(self.folder / INDEX_FILE, f"is wrong about {key}: {fault}")
        return boxes

    def file_sizes(self) -> dict[str, int]:
        """The length that each file must have; for Megatron's, the least."""
        if self.record:
            return {
                name: sum(b.length for b in blocks) for name, blocks in self.record.files.items()
            }
        sizes: dict[str, int] = {}
        for at in self.storage_data.values():
            sizes[at.relative_path] = max(sizes.get(at.relative_path, 0), at.offset + at.length)
        return sizes

    def check_size(self, name: str, expected: int) -> None:
        path = self._path(name)
        with reading(path):
            size = path.stat().st_size
        if size < expected or (self.record and size > expected):
            raise damaged(path, f"has {size} bytes, not {expected}")

    def check_items(self, indexes: Iterable[MetadataIndex]) -> None:
        """Read these items, and raise unless they are as they were written."""
        piece = bytearray(_PIECE_BYTES)
        for file, index, _ in self._by_file((index, None) for index in set(indexes)):
            with reading(Path(file.name)):
                if self.record:
                    self._check_block(file, index, memoryview(piece))
                elif index.fqn in self.tensors:
                    decode(self._checked_bytes(file, index), index.fqn)
                else:
                    self._checked_bytes(file, index)

    def fill(self, reads: Iterable[Read]) -> None:
        """Call `check_items` first: this does not check pgkit's bytes again."""
        for file, index, read in self._by_file((read.item, read) for read in reads):
            with reading(Path(file.name)):
                if self.record:
                    self._read_elements(file, read)
                else:
                    stored = decode(self._checked_bytes(file, index), index.fqn)
                    chunk = stored.view(read.chunk.shape)
                    read.target.copy_(chunk[read.part.slices_in(read.chunk)])

    def _decoded(self, index: MetadataIndex, decoder: Callable[..., Any] = decode) -> Any:
        with reading(self.folder / INDEX_FILE):
            path = self._path(self.storage_data[index].relative_path)
        with reading(path), path.open("rb") as file:
            return decoder(self._checked_bytes(file, index), f"{index.fqn} in {path}", self._allow)

    def _read_elements(self, file: io.BufferedReader, read: Read) -> None:
        """Read from the first element wanted to the last, straight into `target` if that fits."""
        index, chunk, part, target = read
        at, dtype = self.storage_data[index], self.tensors[index.fqn].properties.dtype
        strides = torch.empty(chunk.shape, device="meta").stride()
        first = sum(a * b for a, b in zip(part.within(chunk.offset).offset, strides, strict=True))
        count = 1 + sum((a - 1) * b for a, b in zip(part.shape, strides, strict=True))
        direct = target.is_cpu and target.is_contiguous() and target.dtype == dtype
        if direct and count == target.numel():
            run = target
        else:
            run = torch.from_numpy(np.empty(count * dtype.itemsize, np.uint8)).view(dtype)
        data_start = self._blocks[at.relative_path, at.offset].data_start
        file.seek(at.offset + data_start + first * dtype.itemsize)
        _read_into(file, bytes_of(run))
        if run is not target:
            target.copy_(run.as_strided(part.shape, strides))

    def _check_block(
        self, file: io.BufferedReader, index: MetadataIndex, piece: memoryview
    ) -> None:
        at, digest = self.storage_data[index], xxh3_64()
        file.seek(at.offset)
        for start in range(0, at.length, len(piece)):
            digest.update(_read_into(file, piece[: at.length - start]))
        self._require_checksum(digest.hexdigest(), at.relative_path, at.offset, index.fqn)

    def _checked_bytes(self, file: io.BufferedReader, index: MetadataIndex) -> bytes:
        at = self.storage_data[index]
        file.seek(at.offset)
        data: bytes = file.read(at.length)
        if self.record:
            self._require_checksum(checksum(data), at.relative_path, at.offset, index.fqn)
        else:
            _check_crc(data, Path(file.name), index.fqn)
        return data

    def _common_bytes(self) -> bytes:
        data = self._whole_file(COMMON_FILE)
        if self.record is None:
            _check_crc(data, self.folder / COMMON_FILE, "its contents")
        return data

    def _whole_file(self, name: str) -> bytes:
        data = (self.folder / name).read_bytes()
        if self.record:
            self._require_checksum(checksum(data), name, 0, "its contents")
        return data

    def _require_checksum(self, found: str, name: str, offset: int, what: str) -> None:
        if found != self._blocks[name, offset].checksum:
            raise damaged(self.folder / name, f"is damaged: the checksum of {what} does not match")

    def _require_torch_dist(self) -> None:
        with reading(self.folder / CONFIG_FILE):
            backend = json.loads(self._whole_file(CONFIG_FILE))["sharded_backend"]
        if backend != "torch_dist":
            raise CheckpointError(
                f"{self.folder} is in Megatron's {backend!r} format. Convert it to torch_dist."
            )

    def _by_file(
        self, wanted: Iterable[tuple[MetadataIndex, object]]
    ) -> Iterator[tuple[io.BufferedReader, MetadataIndex, Any]]:
        """In the order in which they lie on disk, each with its open file."""
        with reading(self.folder / INDEX_FILE):
            placed = [(self.storage_data[index], index, tag) for index, tag in wanted]
        placed.sort(key=lambda entry: (entry[0].relative_path, entry[0].offset))
        for name, entries in itertools.groupby(placed, lambda entry: entry[0].relative_path):
            path = self._path(name)
            with reading(path), path.open("rb") as file:
                for _, index, tag in entries:
                    yield file, index, tag

    def _path(self, name: str) -> Path:
        if Path(name).name != name:
            raise damaged(self.folder / INDEX_FILE, f"points to {name!r}, outside its folder")
        return self.folder / name


def _read_into(file: io.BufferedReader, memory: memoryview) -> memoryview:
    if file.readinto(memory) != len(memory):
        raise damaged(Path(file.name), "ends too soon")
    return memory


def _check_crc(data: bytes, path: Path, what: str) -> None:
    """`torch.save` writes CRCs, unless told not to, but `torch.load` does not look at them."""
    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        if any(member.CRC for member in archive.infolist()) and archive.testzip():
            raise damaged(path, f"is damaged: the checksum of {what} does not match")
