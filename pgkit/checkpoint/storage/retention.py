"""Which checkpoints a new one makes needless. It can stand in only for what it holds itself."""

import functools
from collections.abc import Collection
from pathlib import Path

from pgkit.checkpoint.storage.directory import checkpoints_in, own_files
from pgkit.checkpoint.storage.errors import CheckpointError
from pgkit.checkpoint.storage.keys import (
    ADAPTER_ITEM,
    EXTRA_PREFIX,
    OPTIMIZER_ITEM,
    SCHEDULER_ITEM,
    is_optimizer_key,
)
from pgkit.checkpoint.storage.reader import CheckingReader
from pgkit.checkpoint.storage.record import Record
from pgkit.tensors.aliases import canonical_key


def superseded(directory: Path, latest: int, keep: int) -> list[Path]:
    """Those before the last `keep`, unless one holds more than each newer one that stays."""
    found = checkpoints_in(directory)
    earlier = [
        folder
        for iteration, folder in reversed(found.items())
        if iteration < latest and _written_by_pgkit(folder, iteration)
    ]
    linked = {path.resolve() for path in directory.iterdir() if path.is_symlink()}
    candidates = [folder for folder in earlier[keep - 1 :] if folder.resolve() not in linked]
    staying = [found[latest], *earlier[: keep - 1]]
    inventory = functools.cache(_inventory)
    for folder in candidates:
        if not any(inventory(folder) <= inventory(newer) for newer in staying):
            staying.append(folder)
    return [folder for folder in candidates if folder not in staying]


def require_no_loss(folder: Path, new_keys: Collection[str]) -> None:
    """Refuse to replace a checkpoint by one from which less of the run can be resumed."""
    reader = _if_whole(folder) if own_files(folder) else None
    if reader and (lost := _parts(reader.items) - _parts(new_keys)):
        raise CheckpointError(
            f"{folder} holds {' and '.join(sorted(lost))}, which this save lacks and would delete. "
            "Save that too, save to another directory, or delete the folder first."
        )


def _parts(keys: Collection[str]) -> set[str]:
    holds = {
        "the optimizer's state": OPTIMIZER_ITEM in keys,
        "the scheduler's state": SCHEDULER_ITEM in keys,
        "data given as extra": any(key.startswith(EXTRA_PREFIX) for key in keys),
        "the frozen weights": ADAPTER_ITEM not in keys,
    }
    return {part for part, held in holds.items() if held}


def _inventory(folder: Path) -> set[str]:
    if (reader := _if_whole(folder)) is None:
        return set()
    weights = (key for key in reader.tensors if not is_optimizer_key(key, reader.tensors))
    return _parts(reader.items) | set(map(canonical_key, weights))


def _if_whole(folder: Path) -> CheckingReader | None:
    try:
        reader = CheckingReader(folder)
        for name, size in reader.file_sizes().items():
            reader.check_size(name, size)
    except CheckpointError:
        return None
    return reader


def _written_by_pgkit(folder: Path, iteration: int) -> bool:
    try:
        return bool(own_files(folder)) and Record.read(folder).iteration == iteration
    except CheckpointError:
        return False
