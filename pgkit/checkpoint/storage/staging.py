"""How a new checkpoint becomes visible, and what goes to make way for it.

Every change is a rename, so a crash at any point leaves each checkpoint that is to stay whole.

1. The first member removes what unfinished saves have left, and makes and locks the partial folder.
2. Each member writes and syncs its file there. The first member then does so for the other files.
3. An earlier folder of that name steps aside, the new one is renamed into place, and the tracker
   file is replaced. The directory is synced after each.
4. Files that pgkit did not write move from the replaced folder to the new one, and stay in a pruned
   one. The rest is renamed as trash, then deleted.
"""

import contextlib
import json
import logging
import os
import shutil
import uuid
from collections.abc import Iterator
from pathlib import Path

from filelock import lock_descriptor, unlock_descriptor

from pgkit.checkpoint.storage.directory import (
    RELEASE,
    REPLACED,
    ROLLBACK_FILE,
    TRACKER_FILE,
    checkpoints_in,
    folder_name,
    is_checkpoint,
    iteration_in,
    own_files,
    save_name,
)
from pgkit.checkpoint.storage.errors import CheckpointError
from pgkit.checkpoint.storage.record import RECORD_FILE, Record
from pgkit.checkpoint.storage.retention import superseded
from pgkit.polling import polls

_PARTIAL, _TRASH = ".pgkit-partial-", ".pgkit-trash-"
_LOCK_SECONDS = 120.0
_log = logging.getLogger("pgkit.checkpoint")


def write_synced(path: Path, data: bytes) -> None:
    with path.open("wb") as file:
        file.write(data)
        file.flush()
        os.fsync(file.fileno())


class Staging:
    """A hidden folder that all members write into. The leader makes, commits and closes it."""

    def __init__(self, directory: Path, iteration: int) -> None:
        self._directory, self._iteration = directory, iteration
        self._target = directory / folder_name(iteration)
        self.path = directory / f"{_PARTIAL}{self._target.name}-{_unique()}"
        _require_own_directory(directory)
        _make_synced(directory)
        _require_replaceable(self._target)
        with locked(directory):
            _set_debris_aside(directory)
            self._began_with = self._higher()
            self.path.mkdir()
            # Held until this process lets go or dies, which tells a live save from debris.
            self._claim = (self.path / RECORD_FILE).open("wb")
            _lock(self._claim.fileno())
        _empty_trash(directory)

    def commit(self, record: Record, keep: int | None) -> None:
        directory, target = self._directory, self._target
        replaced = directory / f"{REPLACED}{target.name}"
        tracker = directory / f"{_PARTIAL}{TRACKER_FILE}"
        write_synced(self.path / RECORD_FILE, record.to_json())
        if self._began_with:
            rollback = {"version": 1, "follows": list(self._began_with)}
            write_synced(self.path / ROLLBACK_FILE, json.dumps(rollback).encode())
        sync(self.path)
        with locked(directory):
            _require_replaceable(target)  # it may have come during the save
            write_synced(tracker, str(self._latest()).encode())
            if os.path.lexists(target):
                if os.path.lexists(replaced):  # by a save of this iteration that began meanwhile
                    _retire(replaced, successor=target)
                target.rename(replaced)
            self.path.rename(target)
            sync(directory)
            tracker.replace(directory / TRACKER_FILE)
            sync(directory)
            if keep is not None:
                _prune(directory, self._iteration, keep)

    def _higher(self) -> dict[str, int]:
        """The saves of higher iterations that are there now, by name."""
        found = checkpoints_in(self._directory).items()
        return {save_name(folder): number for number, folder in found if number > self._iteration}

    def _latest(self) -> int:
        """A slow background save must not hide a higher iteration that was saved meanwhile."""
        since = [number for name, number in self._higher().items() if name not in self._began_with]
        return max(since, default=self._iteration)

    def close(self) -> None:
        """Remove what the save no longer needs, whether it was committed or not."""
        self._claim.close()
        try:
            with locked(self._directory):
                if self.path.exists():
                    _discard(self.path)
                _set_debris_aside(self._directory)
            _empty_trash(self._directory)
        except OSError as error:
            _log.warning("Could not tidy %s; the next save will: %s", self._directory, error)


def _require_own_directory(directory: Path) -> None:
    """A load of the run would not look inside one of its checkpoints, and pruning deletes those."""
    real = directory.resolve()
    if not (real.name == RELEASE and is_checkpoint(real)) and iteration_in(real.name) is None:
        return
    run = real.parent
    if (run / TRACKER_FILE).exists() or checkpoints_in(run):
        raise CheckpointError(
            f"{directory} is the folder of one checkpoint of {run}, where a load would miss a new "
            f"save. Save to {run}, or to another directory."
        )


def _require_replaceable(target: Path) -> None:
    """Megatron's own checkpoint is not, as it holds state that pgkit neither reads nor writes."""
    is_folder = target.is_dir() and not target.is_symlink()
    holds_none = is_folder and not is_checkpoint(target) and not any(target.glob("mp_rank_*"))
    if os.path.lexists(target) and not holds_none and not own_files(target):
        raise CheckpointError(f"{target} exists, and pgkit did not write it. Move it away first.")


def _set_debris_aside(directory: Path) -> None:
    for name in os.listdir(directory):
        path = directory / name
        if name.startswith(_PARTIAL) and not _is_claimed(path):
            _discard(path)
        elif name.startswith(REPLACED):
            original = directory / name.removeprefix(REPLACED)
            if original.exists():
                _retire(path, successor=original)
            else:
                path.rename(original)


def _retire(folder: Path, successor: Path) -> None:
    """Delete a checkpoint that was replaced. What others put into its folder moves on."""
    others = set() if folder.is_symlink() else set(folder.iterdir()) - set(own_files(folder))
    for path in others:
        moved = successor / path.name
        if os.path.lexists(moved):
            moved = successor / f"{path.name}.kept-{_unique()}"
        path.rename(moved)
    if others:
        sync(successor)
    _discard(folder)


def _prune(directory: Path, latest: int, keep: int) -> None:
    try:
        for folder in superseded(directory, latest, keep):
            own = own_files(folder)
            if len(own) == len(os.listdir(folder)):
                _discard(folder)
                continue
            for path in own:  # the record goes last, so the next save finishes this after a crash
                path.rename(directory / f"{_TRASH}{_unique()}")
    except OSError as error:  # the new checkpoint is safe, so the run goes on
        _log.warning("Could not prune old checkpoints in %s: %s", directory, error)


def _unique() -> str:
    return uuid.uuid4().hex[:8]


def _discard(path: Path) -> None:
    """Hide it first, so that nobody meets it half deleted."""
    path.rename(path.with_name(f"{_TRASH}{_unique()}"))


def _empty_trash(directory: Path) -> None:
    for path in directory.glob(f"{_TRASH}*"):
        if path.is_dir() and not path.is_symlink():
            shutil.rmtree(path, ignore_errors=True)
        else:
            path.unlink(missing_ok=True)


def _lock(descriptor: int) -> bool:
    """False if another holds it. On a file system without locks, nobody does."""
    try:
        return lock_descriptor(descriptor, blocking=False)
    except OSError:
        return True


def _is_claimed(staging: Path) -> bool:
    try:
        with (staging / RECORD_FILE).open("r+b") as claim:
            return not _lock(claim.fileno())
    except (FileNotFoundError, NotADirectoryError):
        return False


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[int]:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


@contextlib.contextmanager
def locked(directory: Path) -> Iterator[None]:
    """Lock the directory itself. A `FileLock` may fall back to a file that outlives its holder."""
    with _opened(directory) as descriptor:
        if not any(_lock(descriptor) for _ in polls(_LOCK_SECONDS)):
            raise TimeoutError(
                f"Another save has held the lock on {directory} for {_LOCK_SECONDS:g} s. "
                "Its process may be frozen: end it, and save again."
            )
        try:
            yield
        finally:
            # A data loader forked meanwhile shares the lock, so closing would not release it.
            with contextlib.suppress(OSError):
                unlock_descriptor(descriptor)


def sync(path: Path) -> None:
    with _opened(path) as descriptor:
        os.fsync(descriptor)


def _make_synced(directory: Path) -> None:
    if not directory.is_dir():
        _make_synced(directory.parent)
        directory.mkdir(exist_ok=True)
        sync(directory.parent)
