"""Megatron's training script counts its schedule in samples, where most others count steps."""

from collections.abc import Callable, Mapping
from typing import Any

# verl's name for the scheduler's state, and the training script's.
SCHEDULE_KEYS = ("lr_scheduler", "opt_param_scheduler")

_LENGTHS = ("lr_warmup_steps", "lr_decay_steps", "wd_incr_steps")
_COUNTS = (*_LENGTHS, "num_steps", "step_lr_rescale_warmup_samples")
_THRESHOLDS = "step_lr_rescale_schedule"


def in_samples(state: Mapping[str, Any], global_batch_size: int) -> dict[str, Any]:
    return _recounted(state, lambda steps: steps * global_batch_size)


def in_unit_of(
    own: Mapping[str, Any], saved: Mapping[str, Any], global_batch_size: int
) -> dict[str, Any]:
    """`saved` in steps, unless more of the lengths in `own` show that it counts samples too."""

    def steps_of(samples: float) -> float:
        steps = samples / global_batch_size
        return int(steps) if steps.is_integer() else steps

    choices = (_recounted(saved, steps_of), dict(saved))
    return max(choices, key=lambda state: sum(state.get(name) == own[name] for name in _LENGTHS))


def _recounted(state: Mapping[str, Any], convert: Callable[[float], float]) -> dict[str, Any]:
    changed: dict[str, Any] = {name: convert(state[name]) for name in _COUNTS if name in state}
    if _THRESHOLDS in state:
        changed[_THRESHOLDS] = tuple((convert(at), factor) for at, factor in state[_THRESHOLDS])
    return {**state, **changed}
