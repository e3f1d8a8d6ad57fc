"""Megatron's training script counts its schedule in samples, where most others count steps."""

from collections.abc import Callable, Mapping
from typing import Any

from pgkit.checkpoint.storage.errors import CheckpointError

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
    """`saved` in steps, unless the lengths in `own` show that it counts samples too."""

    def steps_of(samples: float) -> float:
        steps = samples / global_batch_size
        return int(steps) if steps.is_integer() else steps

    in_steps = _recounted(saved, steps_of)
    # The warm-up goes first, since a run that is made longer keeps it.
    for name in _LENGTHS:
        for state in (in_steps, saved):
            if own[name] and state.get(name) == own[name]:
                return dict(state)
    decay, steps, samples = (state.get("lr_decay_steps", 0) for state in (own, in_steps, saved))
    if steps != samples and decay**2 > steps * samples:  # it is nearer to the samples
        raise CheckpointError(
            f"Megatron's schedule decays over {steps} steps, which are {samples} samples, and "
            f"lr_decay_steps={decay} does not show which of the two this scheduler counts. Give it "
            "the saved length in its own unit, and set its lr_decay_steps after the load."
        )
    return in_steps


def _recounted(state: Mapping[str, Any], convert: Callable[[float], float]) -> dict[str, Any]:
    changed: dict[str, Any] = {name: convert(state[name]) for name in _COUNTS if name in state}
    if _THRESHOLDS in state:
        changed[_THRESHOLDS] = tuple((convert(at), factor) for at, factor in state[_THRESHOLDS])
    return {**state, **changed}
