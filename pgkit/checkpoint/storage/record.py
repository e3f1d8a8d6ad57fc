"""pgkit's own record of a checkpoint, in JSON. docs/checkpoint-format.md describes it."""

import json
from pathlib import Path
from typing import NamedTuple, Self

import attrs
from xxhash import xxh3_64_hexdigest

from pgkit.checkpoint.storage.errors import CheckpointError, damaged, reading
from pgkit.layout import Layout

RECORD_FILE = "pgkit.json"
FORMAT_VERSION = 1


def checksum(data: bytes | memoryview) -> str:
    return xxh3_64_hexdigest(data)


class FileBlock(NamedTuple):
    """A run of a file's bytes. If it holds a tensor, the elements are `data_start` bytes in."""

    length: int
    checksum: str
    data_start: int = 0

    @classmethod
    def of(cls, data: bytes) -> Self:
        return cls(len(data), checksum(data))


@attrs.frozen
class Record:
    """`files` has each file's blocks, end to end. `extra` has each member's item, or `None`."""

    iteration: int
    layout: Layout
    rng: dict[str, object]
    extra: list[str | None]
    files: dict[str, list[FileBlock]]

    def to_json(self) -> bytes:
        fields = attrs.asdict(self, recurse=False) | {"layout": self.layout.to_dict()}
        fields = {"version": FORMAT_VERSION, **fields}
        return _compact(fields | {"checksum": checksum(_compact(fields))})

    @classmethod
    def read(cls, folder: Path) -> Self:
        path = folder / RECORD_FILE
        with reading(path):
            fields = json.loads(path.read_bytes())
            intact = fields.pop("checksum", None) == checksum(_compact(fields))
            if (version := fields.pop("version")) != FORMAT_VERSION:
                raise CheckpointError(
                    f"{path} has format version {version!r}, and this pgkit reads version "
                    f"{FORMAT_VERSION}. Upgrade pgkit."
                )
            if not intact:
                raise damaged(path, "does not match its own checksum")
            files = {
                name: [FileBlock(*b) for b in blocks] for name, blocks in fields["files"].items()
            }
            return cls(**fields | {"layout": Layout.from_dict(fields["layout"]), "files": files})


def _compact(fields: dict[str, object]) -> bytes:
    return json.dumps(fields, separators=(",", ":")).encode()
