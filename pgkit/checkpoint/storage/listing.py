"""What is in a directory of checkpoints, found by one process with no groups."""

import contextlib
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

from pgkit.arguments import Json, as_directory, dtype_spelled
from pgkit.checkpoint.storage.directory import checkpoints_in, is_checkpoint, iteration_in, locate
from pgkit.checkpoint.storage.errors import CheckpointError, NoCheckpointError
from pgkit.checkpoint.storage.reader import CheckingReader
from pgkit.upstream.megatron.dist_checkpoint import COMMON_FILE

_FORMAT_VERSION = 1


def list_checkpoints(given: str, *, iteration: int | None, verify: bool) -> Json:
    """Versioned, JSON-ready data. Damage is listed under `problems`, not raised."""
    directory, latest = as_directory(given), None
    problems: list[str] = []
    with _noting(problems):
        latest = locate(directory, None)
    if iteration is not None:
        folders = [locate(directory, iteration)]
    else:
        folders = [directory] if is_checkpoint(directory) else []
        folders += checkpoints_in(directory).values()
        folders += [latest] if latest and latest not in folders else []
    checkpoints = [_describe(folder, folder == latest, verify) for folder in folders]
    return {
        "version": _FORMAT_VERSION,
        "directory": str(directory),
        "checkpoints": checkpoints,
        "problems": problems + [problem for each in checkpoints for problem in each["problems"]],
    }


def _describe(folder: Path, latest: bool, verify: bool) -> Json:
    problems: list[str] = []
    found: dict[str, object] = {"path": str(folder), "iteration": iteration_in(folder.name)}
    found |= {"written_by": None, "layout": None, "bytes": None, "tensors": [], "objects": []}
    with _noting(problems):
        reader = CheckingReader(folder)
        record, sizes = reader.record, reader.file_sizes()
        found |= {
            "iteration": reader.iteration(),
            "written_by": "pgkit" if record else "megatron",
            "layout": record.layout.to_dict() if record else None,
            "bytes": sum(sizes.values()),
            "tensors": [
                {
                    "key": key,
                    "shape": list(stored.size),
                    "dtype": dtype_spelled(stored.properties.dtype),
                    "bytes": stored.size.numel() * stored.properties.dtype.itemsize,
                }
                for key, stored in sorted(reader.tensors.items())
            ],
            "objects": sorted(reader.items.keys() - reader.tensors.keys()),
        }
        in_file = defaultdict(list)
        for index, at in reader.storage_data.items():
            in_file[at.relative_path].append(index)
        for name, size in sizes.items():
            with _noting(problems):
                reader.check_size(name, size)
                if verify:
                    reader.check_items(in_file[name])
        if verify and not any(COMMON_FILE in problem for problem in problems):
            reader.check_common()
    return found | {"latest": latest, "verified": verify and not problems, "problems": problems}


@contextlib.contextmanager
def _noting(problems: list[str]) -> Iterator[None]:
    try:
        yield
    except NoCheckpointError:
        raise
    except CheckpointError as error:
        problems.append(str(error))
