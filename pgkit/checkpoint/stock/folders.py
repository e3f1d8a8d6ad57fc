"""Where verl's Megatron engine keeps its `torch_dist` checkpoints.

A run has `global_step_100/actor`, or `global_step_100` alone after SFT. In there, the weights and
the optimizer are two checkpoints. Earlier versions of verl wrote one, directly in that folder.
"""

import re
from pathlib import Path

from pgkit.checkpoint.storage.directory import TRACKER_FILE, is_checkpoint, locate
from pgkit.checkpoint.storage.errors import CheckpointError, damaged, reading

_SHARDS = "dist_ckpt"
_WEIGHTS, _OPTIMIZER = f"model/{_SHARDS}", f"optimizer/{_SHARDS}"
_PRETRAINED = "model/huggingface"
_OWN = "pgkit"  # what pgkit's engine writes in their place
_STEP = re.compile(r"global_step_([0-9]+)")


def locate_in_verl(directory: Path, iteration: int | None) -> Path | None:
    """The checkpoint with the weights, or else the optimizer's. `None` if this is not verl's."""
    if any(directory.glob("iter_*")) or is_checkpoint(directory) != (directory.name == _SHARDS):
        return None
    if any(directory.glob("global_step_*")) and (directory / TRACKER_FILE).exists():
        directory = _step_folder(directory, iteration)
    for role in (_role_folder(directory), directory / "actor"):
        if any(role.glob(f"{_OWN}/iter_*")):
            return locate(role / _OWN, iteration)
        for inner in (_WEIGHTS, _OPTIMIZER, _SHARDS):
            if is_checkpoint(role / inner):
                return role / inner
        if any(role.glob("model_world_size_*.pt")):
            raise CheckpointError(
                f"{role} is of verl's FSDP engine. Turn it into Hugging Face files with "
                "verl.model_merger, and load those with from_pretrained."
            )
        if (pretrained := role / _PRETRAINED).exists():
            raise CheckpointError(
                f"{role} has none of Megatron's checkpoints. Load its weights with "
                f"from_pretrained({str(pretrained)!r})."
            )
    return None


def optimizer_folder(folder: Path) -> Path:
    """The checkpoint that has the optimizer of the weights in `folder`."""
    beside = _role_folder(folder) / _OPTIMIZER
    return beside if folder.match(_WEIGHTS) and any(beside.glob("*")) else folder


def pretrained_folder(folder: Path) -> Path | None:
    """Where the weights are, if verl saved them only as Hugging Face files."""
    role = _role_folder(folder)
    for path in (role / _PRETRAINED, role / "huggingface"):
        if folder.name == _SHARDS and path.exists():
            return path
    return None


def global_step(folder: Path) -> int | None:
    role = _role_folder(folder)
    found = _STEP.fullmatch(role.name) or _STEP.fullmatch(role.parent.name)
    return int(found[1]) if found else None


def _role_folder(folder: Path) -> Path:
    if folder.match(_WEIGHTS) or folder.match(_OPTIMIZER):
        return folder.parent.parent
    return folder.parent if folder.name == _SHARDS else folder


def _step_folder(run: Path, iteration: int | None) -> Path:
    if iteration is None:
        with reading(run / TRACKER_FILE):
            iteration = int((run / TRACKER_FILE).read_text())
    if not (folder := run / f"global_step_{iteration}").exists():
        raise damaged(folder, "is missing")
    return folder
