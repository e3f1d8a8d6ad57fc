"""Whether a program resumes with the rates, decay and schedule that its checkpoint was saved with.

A group's settings move during a run, by a scheduler or by hand, and a load restores them. That
must not undo a change to the program, so what the two runs were configured with is compared.
"""

import math
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from megatron.core.optimizer_param_scheduler import OptimizerParamScheduler
from torch.optim.lr_scheduler import LRScheduler

from pgkit.checkpoint.storage.errors import CheckpointError
from pgkit.tensors.optimizer_settings import matched_groups, plain_settings
from pgkit.tensors.shard import Shard

Change = tuple[str, Any, Any]  # a setting's name, its saved value and the program's

_MOVING = {"lr", "weight_decay", "betas", "momentum"}
_FIXED = {"max_lr", "min_lr", "initial_lr", "start_wd", "end_wd", "wd_mult", "lr_mult"}
_FIXED |= {"eps", "maximize", "nesterov", "dampening"}


def changed_groups(
    optimizer: object,
    shards: Sequence[Shard],
    settings: Mapping[str, Any],
    leave: Container[str],
    scheduler: object,
    *,
    was_scheduled: bool,
) -> Iterator[Change]:
    """The settings of this rank's parameter groups that the program has changed."""
    for inner, group, match_of in matched_groups(optimizer, shards, settings, leave):
        own, defaults = plain_settings(group), plain_settings(inner.defaults)
        # A group's own value is not among the optimizer's defaults. Megatron's note theirs apart.
        apart = {name for name in _MOVING & own.keys() if own[name] != defaults.get(name)}
        if "wd_mult" in own:
            apart.clear()
        elif "initial_lr" in own:
            apart -= {"lr", "betas", "momentum"} if "base_momentum" in own else {"lr"}
        for saved in {id(match): match for match in match_of.values() if match}.values():
            unexplained = apart if "defaults" in saved else apart | (_MOVING - {"lr"})
            if "wd_mult" in own and _never_moved(saved["settings"]):
                unexplained = unexplained | {"lr"}
            if not own.get("lr"):  # a warm-up by hand begins there
                unexplained = unexplained - {"lr"}
            if was_scheduled and scheduler is None:  # nothing would move the saved values again
                unexplained = _MOVING
            yield from _changes(saved.get("defaults", {}), defaults, _MOVING)
            compared = _FIXED | (unexplained - _moved_by(scheduler, own))
            yield from _changes(saved["settings"], own, compared)


def require_unchanged(folder: Path, changes: Iterable[Change]) -> None:
    by_name = {name: (saved, own) for name, saved, own in changes}
    if by_name:
        saved = ", ".join(f"{name}={value!r:.80}" for name, (value, _) in by_name.items())
        own = ", ".join(f"{name}={value!r:.80}" for name, (_, value) in by_name.items())
        raise CheckpointError(
            f"{folder} was saved with {saved}, and this optimizer and scheduler have {own}. Pass "
            "hyperparameters='own' to go on with these, or 'saved' for the checkpoint's."
        )


def _never_moved(group: Mapping[str, object]) -> bool:
    return _are_equal(group["lr"], group.get("max_lr"))


def _moved_by(scheduler: object, group: Mapping[str, object]) -> set[str]:
    if scheduler is None:
        return set()
    if isinstance(scheduler, OptimizerParamScheduler):
        return {"lr", "weight_decay"}
    if type(scheduler).__module__ == LRScheduler.__module__:
        return {"lr", "betas", "momentum"} if "base_momentum" in group else {"lr"}
    return _MOVING


def _changes(
    saved: Mapping[str, object], own: Mapping[str, object], names: set[str]
) -> Iterator[Change]:
    for name in sorted(names & saved.keys() & own.keys()):
        if not _are_equal(saved[name], own[name]):
            yield name, saved[name], own[name]


def _are_equal(saved: object, own: object) -> bool:
    """A rate may have been a float32 tensor, and an unset `min_lr` is zero."""
    if isinstance(saved, tuple | list) and isinstance(own, tuple | list):
        return len(saved) == len(own) and all(map(_are_equal, saved, own))
    if isinstance(saved, int | float | None) and isinstance(own, int | float | None):
        return math.isclose(saved or 0, own or 0, rel_tol=1e-6)
    return saved == own
