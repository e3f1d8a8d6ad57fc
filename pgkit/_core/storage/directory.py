"""A directory of checkpoints: which is the latest, and how a new one becomes visible.

Every change is a rename, so a crash at any point leaves each checkpoint whole or absent.
"""

import contextlib
import fcntl
import json
import logging
import os
import re
import shutil
import uuid
from collections.abc import Iterator
from pathlib import Path

from pgkit._core.polling import polls
from pgkit._core.storage.errors import CheckpointError, NoCheckpointError, damaged, reading
from pgkit._core.storage.record import RECORD_FILE, Record
from pgkit._errors import ConfigError, listed

TRACKER_FILE = "latest_checkpointed_iteration.txt"
CONFIG_FILE = "metadata.json"  # Megatron writes it last
INDEX_FILE = ".metadata"
ROLLBACK_FILE = "pgkit-rollback.json"  # only in a save that follows one of a higher iteration
_RELEASE = "release"
_PARTIAL, _REPLACED, _TRASH = ".pgkit-partial-", ".pgkit-replaced-", ".pgkit-trash-"
_FOLDER = re.compile(r"iter_([0-9]{7}|[1-9][0-9]{7,})")
_OWN_DATA_FILE = re.compile(r"__[0-9]+_[0-9a-f]{8}\.distcp")  # Megatron's end in a small number
_LOCK_SECONDS = 120.0
_log = logging.getLogger("pgkit.checkpoint")


def folder_name(iteration: int) -> str:
    return f"iter_{iteration:07d}"


def iteration_in(name: str) -> int | None:
    match = _FOLDER.fullmatch(name.removeprefix(_REPLACED))
    return int(match[1]) if match else None


def _has_own_files(folder: Path) -> bool:
    """Whether pgkit wrote it, however much of it is lost."""
    names = (path.name for path in folder.glob("__*"))
    return (folder / RECORD_FILE).exists() or any(map(_OWN_DATA_FILE.fullmatch, names))


def is_checkpoint(folder: Path) -> bool:
    if _has_own_files(folder):
        return True
    return (folder / CONFIG_FILE).exists() and (
        (folder / INDEX_FILE).exists() or iteration_in(folder.name) is not None
    )


def checkpoints_in(directory: Path) -> dict[int, Path]:
    """By ascending iteration. One that a crash left set aside stands in for its replacement."""
    names = sorted(os.listdir(directory)) if directory.exists() else []  # those set aside first
    found = {iteration_in(name): directory / name for name in names}
    numbers = sorted(number for number in found if number is not None)
    return {number: found[number] for number in numbers if is_checkpoint(found[number])}


def locate(directory: Path, iteration: int | None) -> Path:
    """The folder to load. `directory` may itself be one, and have later saves inside it."""
    if directory.exists() and not directory.is_dir():
        raise ConfigError(f"{directory} is a file. Give the directory that holds the checkpoints.")
    tracker = directory / TRACKER_FILE
    has_tracker, found = tracker.exists(), checkpoints_in(directory)
    inside = bool(found) if iteration is None else iteration in found
    if not inside and is_checkpoint(directory):
        return directory
    if not found and not has_tracker:
        if iteration is None and is_checkpoint(directory / _RELEASE):
            return directory / _RELEASE
        raise NoCheckpointError(f"{directory} holds no checkpoint.")
    choices = f"The iterations there are: {listed(list(reversed(found))) or 'none'}."
    if iteration is not None:
        if iteration not in found:
            raise CheckpointError(f"{directory} has no whole {folder_name(iteration)}. {choices}")
        return found[iteration]
    if not has_tracker:
        return _saved_last(found)
    with reading(tracker):
        # Another collection may commit meanwhile, so list until the tracker holds still.
        latest = None
        while (named := tracker.read_text().strip()) != latest:
            latest, found = named, checkpoints_in(directory)
        if latest == _RELEASE:
            return directory / latest
        if int(latest) in found:
            return found[int(latest)]
    folder = directory / folder_name(int(latest))
    lost = folder / CONFIG_FILE if folder.exists() else folder
    raise damaged(lost, f"is missing, though {tracker} names that iteration")


def passed_over(directory: Path, folder: Path) -> dict[int, bool]:
    """The iterations that were saved after `folder`, which a stale tracker file names.

    Those with `False` are only higher, and so later if the writer of `folder` noted rollbacks.
    """
    if folder == directory:
        return {}
    found, own = checkpoints_in(directory), iteration_in(folder.name)
    if own is None:  # a release is where a run starts
        return {number: True for number, other in found.items() if _has_own_files(other)}
    try:
        earlier, name = _rolled_back_by(folder), _save_name(folder)
        return {
            number: certain
            for number, other in found.items()
            if (certain := name in _rolled_back_by(other))
            or (number > own and _save_name(other) not in earlier)
        }
    except CheckpointError:  # damage to another checkpoint is no reason to refuse this one
        return {}


def _saved_last(found: dict[int, Path]) -> Path:
    """The highest iteration, unless the run went back from it."""
    earlier = {name for folder in found.values() for name in _rolled_back_by(folder)}
    current = [number for number, folder in found.items() if _save_name(folder) not in earlier]
    return found[max(current or found)]


def _save_name(folder: Path) -> str:
    """It differs between two saves of one iteration."""
    first_file = min((path.name for path in folder.glob("__0_*")), default="")
    return f"{folder.name.removeprefix(_REPLACED)}/{first_file}"


def _rolled_back_by(folder: Path) -> list[str]:
    path = folder / ROLLBACK_FILE
    with reading(path):
        try:
            return list(json.loads(path.read_bytes())["follows"])
        except FileNotFoundError:
            return []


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
        self.path = directory / f"{_PARTIAL}{self._target.name}-{uuid.uuid4().hex[:8]}"
        _require_own_directory(directory)
        _make_synced(directory)
        _require_replaceable(self._target)
        with _exclusive(directory):
            _set_debris_aside(directory)
            self._began_with = self._higher()
            self.path.mkdir()
            # Held until this process lets go or dies, which tells a live save from debris.
            self._claim = (self.path / RECORD_FILE).open("wb")
            _lock(self._claim.fileno())
        _empty_trash(directory)

    def commit(self, record: Record, keep: int | None) -> None:
        directory, target = self._directory, self._target
        replaced = directory / f"{_REPLACED}{target.name}"
        tracker = directory / f"{_PARTIAL}{TRACKER_FILE}"
        write_synced(self.path / RECORD_FILE, record.to_json())
        if self._began_with:
            rollback = {"version": 1, "follows": list(self._began_with)}
            write_synced(self.path / ROLLBACK_FILE, json.dumps(rollback).encode())
        sync(self.path)
        with _exclusive(directory):
            write_synced(tracker, str(self._latest()).encode())
            if os.path.lexists(target):
                if os.path.lexists(replaced):  # by a save of this iteration that began meanwhile
                    _discard(replaced)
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
        return {_save_name(folder): number for number, folder in found if number > self._iteration}

    def _latest(self) -> int:
        """A slow background save must not hide a higher iteration that was saved meanwhile."""
        since = [number for name, number in self._higher().items() if name not in self._began_with]
        return max(since, default=self._iteration)

    def close(self) -> None:
        """Remove what the save no longer needs, whether it was committed or not."""
        self._claim.close()
        try:
            with _exclusive(self._directory):
                if self.path.exists():
                    _discard(self.path)
                _set_debris_aside(self._directory)
            _empty_trash(self._directory)
        except OSError as error:
            _log.warning("Could not tidy %s; the next save will: %s", self._directory, error)


def _require_own_directory(directory: Path) -> None:
    """A load of the run would not look inside one of its checkpoints, and pruning deletes those."""
    real = directory.resolve()
    if not (real.name == _RELEASE and is_checkpoint(real)) and iteration_in(real.name) is None:
        return
    run = real.parent
    if (run / TRACKER_FILE).exists() or checkpoints_in(run):
        raise CheckpointError(
            f"{directory} is the folder of one checkpoint of {run}, where a load would miss a new "
            f"save. Save to {run}, or to another directory."
        )


def _require_replaceable(target: Path) -> None:
    """Megatron's own checkpoint is not, as it holds state that pgkit neither reads nor writes."""
    if target.exists() and not _has_own_files(target) and (target.is_file() or os.listdir(target)):
        raise CheckpointError(f"{target} exists, and pgkit did not write it. Move it away first.")


def _set_debris_aside(directory: Path) -> None:
    for name in os.listdir(directory):
        path = directory / name
        if name.startswith(_PARTIAL) and not _is_claimed(path):
            _discard(path)
        elif name.startswith(_REPLACED):
            original = directory / name.removeprefix(_REPLACED)
            if original.exists():
                _discard(path)
            else:
                path.rename(original)


def _prune(directory: Path, latest: int, keep: int) -> None:
    try:
        earlier = [
            folder
            for iteration, folder in reversed(checkpoints_in(directory).items())
            if iteration < latest and _written_by_pgkit(folder, iteration)
        ]
        for folder in earlier[keep - 1 :]:
            _discard(folder)
    except OSError as error:  # the new checkpoint is safe, so the run goes on
        _log.warning("Could not prune old checkpoints in %s: %s", directory, error)


def _written_by_pgkit(folder: Path, iteration: int) -> bool:
    try:
        return not folder.is_symlink() and Record.read(folder).iteration == iteration
    except CheckpointError:
        return False


def _discard(path: Path) -> None:
    """Hide it first, so that nobody meets it half deleted."""
    path.rename(path.with_name(f"{_TRASH}{uuid.uuid4().hex[:8]}"))


def _empty_trash(directory: Path) -> None:
    for path in directory.glob(f"{_TRASH}*"):
        if path.is_dir() and not path.is_symlink():
            shutil.rmtree(path, ignore_errors=True)
        else:
            path.unlink(missing_ok=True)


def _lock(descriptor: int) -> bool:
    """False if another holds it. On a file system without locks, nobody does."""
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        return not isinstance(error, BlockingIOError)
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
def _exclusive(directory: Path) -> Iterator[None]:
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
                fcntl.flock(descriptor, fcntl.LOCK_UN)


def sync(path: Path) -> None:
    with _opened(path) as descriptor:
        os.fsync(descriptor)


def _make_synced(directory: Path) -> None:
    if not directory.is_dir():
        _make_synced(directory.parent)
        directory.mkdir(exist_ok=True)
        sync(directory.parent)
