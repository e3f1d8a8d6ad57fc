"""Megatron's learning-rate scheduler from a small config."""

import dataclasses
import inspect
import math
from collections.abc import Mapping
from typing import Any, Literal

from megatron.core.optimizer import MegatronOptimizer
from megatron.core.optimizer_param_scheduler import OptimizerParamScheduler

from pgkit.errors import ConfigError
from pgkit.training.config_reading import as_dict, read_fields
from pgkit.upstream.megatron.schedulers import ask_for_saved

_ALIASES = {"lr": "max_lr", "learning_rate": "max_lr", "warmup_steps": "lr_warmup_steps"}


@dataclasses.dataclass
class Scheduler:
    """The types of `OptimizerParamScheduler`'s arguments, for `read_fields`."""

    init_lr: float
    max_lr: float
    min_lr: float
    lr_warmup_steps: int
    lr_decay_steps: int
    lr_decay_style: Literal["constant", "linear", "cosine", "inverse-square-root", "WSD"]
    start_wd: float
    end_wd: float
    wd_incr_steps: int
    wd_incr_style: Literal["constant", "linear", "cosine"]
    use_checkpoint_opt_param_scheduler: bool
    override_opt_param_scheduler: bool
    wsd_decay_steps: int
    lr_wsd_decay_style: Literal["linear", "cosine", "exponential", "minus_sqrt"]
    step_lr_rescale_schedule: str
    step_lr_rescale_warmup_samples: int


def get_scheduler(
    optimizer: MegatronOptimizer, config: Mapping[str, object] | None = None
) -> OptimizerParamScheduler:
    """Megatron's scheduler. Call its `step(1)` after each step. It does not communicate.

    ```python
    scheduler = get_scheduler(optimizer, {"lr_warmup_steps": 10, "lr_decay_steps": 500})
    ```

    Args:
        optimizer: From `get_optimizer`. Its config gives the rates and the weight decay.
        config: A dict or a DictConfig of `OptimizerParamScheduler`'s arguments. With none, rate and
            decay are constant. `lr_decay_steps` counts the warm-up too, and alone means a linear
            decay. A checkpoint with another schedule is refused, unless you choose this one with
            `override_opt_param_scheduler` or that one with `use_checkpoint_opt_param_scheduler`.

    Raises:
        ConfigError: A key is unknown, or a value is invalid or contradicts another.
    """
    if not isinstance(optimizer, MegatronOptimizer):
        raise ConfigError(
            f"The optimizer is a {type(optimizer).__name__}. Pass one from get_optimizer(model)."
        )
    given = read_fields(Scheduler, as_dict({} if config is None else config, "config"), _ALIASES)
    for name in given.keys() - inspect.signature(OptimizerParamScheduler).parameters.keys():
        raise ConfigError(f"{name} needs a newer megatron-core. Leave it out.")
    settings = _defaults(given, optimizer.config) | given
    _check(settings, given)
    for group in optimizer.param_groups:
        # A group's own rates outrank the scheduler's. Those that are decoupled keep theirs.
        if group.get("max_lr") == optimizer.config.lr or group.get("default_config"):
            group |= {name: settings[name] for name in ("max_lr", "min_lr") if name in group}
    scheduler = OptimizerParamScheduler(optimizer, **settings)
    if settings["use_checkpoint_opt_param_scheduler"]:
        ask_for_saved(scheduler)
    return scheduler


def _defaults(given: dict[str, Any], optimizer_config: Any) -> dict[str, Any]:
    start = given.get("start_wd", optimizer_config.weight_decay)
    end = given.get("end_wd", optimizer_config.weight_decay if "wd_incr_style" in given else start)
    steps = given.get("lr_decay_steps", given.get("lr_warmup_steps", 0) + 1)
    return {
        "init_lr": 0.0,
        "max_lr": optimizer_config.lr,
        "min_lr": optimizer_config.min_lr or 0.0,
        "lr_warmup_steps": 0,
        "lr_decay_steps": steps,
        "lr_decay_style": "linear" if "lr_decay_steps" in given else "constant",
        "start_wd": start,
        "end_wd": end,
        "wd_incr_steps": steps,
        "wd_incr_style": "constant" if start == end else "linear",
        "use_checkpoint_opt_param_scheduler": False,
        "override_opt_param_scheduler": False,
        "lr_wsd_decay_style": "exponential",
    }


def _check(settings: dict[str, Any], given: dict[str, Any]) -> None:
    for name, value in given.items():
        least = int(name in ("lr_decay_steps", "wd_incr_steps", "wsd_decay_steps"))
        if type(value) in (int, float) and not least <= value < math.inf:
            raise ConfigError(f"{name}={value!r} cannot be used. Give {least} or more.")
    ordered = (("min_lr", "max_lr"), ("init_lr", "max_lr"), ("start_wd", "end_wd"))
    for low, high in (*ordered, ("wsd_decay_steps", "lr_decay_steps")):
        if settings.get(low, 0) > settings[high]:
            raise ConfigError(f"{low}={settings[low]} is above {high}={settings[high]}. Lower it.")
    style, varies = settings["lr_decay_style"], settings["start_wd"] != settings["end_wd"]
    needs = {
        "lr_decay_steps": style != "constant" and f"lr_decay_style={style!r}",
        "wsd_decay_steps": style == "WSD" and "lr_decay_style='WSD'",
        "wd_incr_steps": varies and "lr_decay_steps" not in given and "A changing weight decay",
    }
    for name in (name for name, reason in needs.items() if reason and name not in given):
        raise ConfigError(f"{needs[name]} needs {name}. Add it.")
    for name in given.keys() & {"wsd_decay_steps", "lr_wsd_decay_style"} if style != "WSD" else ():
        raise ConfigError(f"{name} has no effect with lr_decay_style={style!r}. Give 'WSD'.")
    if settings["lr_warmup_steps"] >= settings["lr_decay_steps"]:
        raise ConfigError(
            f"lr_warmup_steps={settings['lr_warmup_steps']} is not below lr_decay_steps="
            f"{settings['lr_decay_steps']}, which counts the warm-up too. Raise that."
        )
    if varies and settings["wd_incr_style"] == "constant":
        raise ConfigError("wd_incr_style='constant' needs start_wd and end_wd to be equal.")
    if settings["use_checkpoint_opt_param_scheduler"] and settings["override_opt_param_scheduler"]:
        raise ConfigError(
            "use_checkpoint_opt_param_scheduler and override_opt_param_scheduler are opposites. "
            "Set one of them."
        )
