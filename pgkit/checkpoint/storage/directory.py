"""A directory of checkpoints: what is in it, and which is the latest."""

import json
import os
import re
from pathlib import Path

from pgkit.checkpoint.storage.errors import CheckpointError, NoCheckpointError, damaged, reading
from pgkit.checkpoint.storage.record import RECORD_FILE
from pgkit.errors import ConfigError, listed
from pgkit.upstream.megatron.dist_checkpoint import COMMON_FILE

TRACKER_FILE = "latest_checkpointed_iteration.txt"
CONFIG_FILE = "metadata.json"  # Megatron writes it last
INDEX_FILE = ".metadata"
ROLLBACK_FILE = "pgkit-rollback.json"  # only in a save that follows one of a higher iteration
RELEASE = "release"
REPLACED = ".pgkit-replaced-"  # before the name of a checkpoint that a new save takes the place of
_OWN_NAMES = (COMMON_FILE, CONFIG_FILE, INDEX_FILE, ROLLBACK_FILE, RECORD_FILE)
_FOLDER = re.compile(r"iter_([0-9]{7}|[1-9][0-9]{7,})")
_OWN_DATA_FILE = re.compile(r"__[0-9]+_[0-9a-f]{8}\.distcp")  # Megatron's end in a small number


def folder_name(iteration: int) -> str:
    return f"iter_{iteration:07d}"


def iteration_in(name: str) -> int | None:
    match = _FOLDER.fullmatch(name.removeprefix(REPLACED))
    return int(match[1]) if match else None


def _has_own_files(folder: Path) -> bool:
    """Whether pgkit wrote it, however much of it is lost."""
    names = (path.name for path in folder.glob("__*"))
    return (folder / RECORD_FILE).exists() or any(map(_OWN_DATA_FILE.fullmatch, names))


def own_files(folder: Path) -> list[Path]:
    """The files that pgkit wrote there, with its record last.

    There are none behind a link, or if Megatron has saved over them.
    """
    if folder.is_symlink() or not folder.is_dir() or not _has_own_files(folder):
        return []
    data = sorted(folder.glob("__*.distcp"))
    if not all(_OWN_DATA_FILE.fullmatch(path.name) for path in data):
        return []
    return [*data, *(folder / name for name in _OWN_NAMES if (folder / name).is_file())]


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
        if iteration is None and is_checkpoint(directory / RELEASE):
            return directory / RELEASE
        _refuse_other_formats(directory, *directory.glob("iter_*"), directory / RELEASE)
        if (directory / INDEX_FILE).is_file():
            raise _not_torch_dist(directory)
        below = sorted(str(path.parent) for path in directory.glob(f"*/{TRACKER_FILE}"))
        hint = f" There are some in {listed(below, 3)}." if below else ""
        raise NoCheckpointError(f"{directory} holds no checkpoint.{hint}")
    choices = f"The iterations there are: {listed(list(reversed(found))) or 'none'}."
    if iteration is not None:
        if iteration not in found:
            _refuse_other_formats(directory / folder_name(iteration))
            raise CheckpointError(f"{directory} has no whole {folder_name(iteration)}. {choices}")
        return found[iteration]
    if not has_tracker:
        return _saved_last(found)
    with reading(tracker):
        # Another collection may commit meanwhile, so list until the tracker holds still.
        latest = None
        while (named := tracker.read_text().strip()) != latest:
            latest, found = named, checkpoints_in(directory)
        if latest == RELEASE:
            _refuse_other_formats(directory / latest)
            return directory / latest
        if int(latest) in found:
            return found[int(latest)]
    folder = directory / folder_name(int(latest))
    _refuse_other_formats(folder)
    if (folder / INDEX_FILE).is_file():
        raise _not_torch_dist(folder)
    lost = folder / CONFIG_FILE if folder.exists() else folder
    raise damaged(lost, f"is missing, though {tracker} names that iteration")


def _refuse_other_formats(*folders: Path) -> None:
    """A run that took one for no checkpoint would start afresh."""
    for folder in folders:
        if any(folder.glob("mp_rank_*")) and not is_checkpoint(folder):
            raise CheckpointError(
                f"{folder} is in Megatron's 'torch' format. Convert it by running Megatron's "
                "script with --load, --ckpt-convert-format torch_dist and --ckpt-convert-save."
            )


def _not_torch_dist(folder: Path) -> CheckpointError:
    return CheckpointError(
        f"{folder / CONFIG_FILE} is missing. Either it is lost, or the checkpoint is in a format "
        "such as Megatron's 'torch_dcp' or 'fsdp_dtensor'. Give a whole one in 'torch_dist'."
    )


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
        earlier, name = _rolled_back_by(folder), save_name(folder)
        return {
            number: certain
            for number, other in found.items()
            if (certain := name in _rolled_back_by(other))
            or (number > own and save_name(other) not in earlier)
        }
    except CheckpointError:  # damage to another checkpoint is no reason to refuse this one
        return {}


def _saved_last(found: dict[int, Path]) -> Path:
    """The highest iteration, unless the run went back from it."""
    earlier = {name for folder in found.values() for name in _rolled_back_by(folder)}
    current = [number for number, folder in found.items() if save_name(folder) not in earlier]
    return found[max(current or found)]


def save_name(folder: Path) -> str:
    """It differs between two saves of one iteration."""
    first_file = min((path.name for path in folder.glob("__0_*")), default="")
    return f"{folder.name.removeprefix(REPLACED)}/{first_file}"


def _rolled_back_by(folder: Path) -> list[str]:
    path = folder / ROLLBACK_FILE
    with reading(path):
        try:
            return list(json.loads(path.read_bytes())["follows"])
        except FileNotFoundError:
            return []
