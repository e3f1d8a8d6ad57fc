"""Megatron's and torch's schedulers store their settings together with how far they have come."""

import inspect
import math
import warnings
from collections.abc import Iterator, Mapping
from typing import Any, Literal

from megatron.core.optimizer_param_scheduler import OptimizerParamScheduler
from torch.optim.lr_scheduler import LambdaLR, LRScheduler, ReduceLROnPlateau

from pgkit.upstream.bindings import temporarily
from pgkit.upstream.patches import Scope, editing

Side = Literal["saved", "own"]  # whose settings a resumed run goes on with

_ASKED_FOR_SAVED = "_pgkit_asked_for_saved"
_TORCH_PROGRESS = ("last_epoch", "best", "num_bad_epochs", "cooldown_counter", "T_cur", "T_i")
_TORCH_NO_SETTINGS = (*_TORCH_PROGRESS, "verbose")
_PROGRESS_ARGUMENTS = {*_TORCH_NO_SETTINGS, "lr", "step", "iteration"}


def ask_for_saved(scheduler: OptimizerParamScheduler) -> None:
    """`use_checkpoint_opt_param_scheduler` is on by default, so it does not show a choice."""
    vars(scheduler)[_ASKED_FOR_SAVED] = True


def chosen_side(scheduler: object) -> Side | None:
    if getattr(scheduler, "override_opt_param_scheduler", False):
        return "own"
    return "saved" if getattr(scheduler, _ASKED_FOR_SAVED, False) else None


def changed_schedule(scheduler: Any, saved: Mapping[str, Any]) -> Iterator[tuple[str, Any, Any]]:
    """Each setting that a load would replace: its name, its saved value and the scheduler's own."""
    if isinstance(scheduler, OptimizerParamScheduler):
        own = scheduler.state_dict()
        without_effect = {"num_steps"}
        if own["lr_decay_style"] == saved["lr_decay_style"] == "constant":
            without_effect.add("lr_decay_steps")
        if own["wd_incr_style"] == saved["wd_incr_style"] == "constant":
            without_effect.add("wd_incr_steps")
        for name, value in saved.items():
            if name not in without_effect and own.get(name) != value:
                yield name, value, own.get(name)
    elif type(scheduler).__module__ != LRScheduler.__module__:
        # A class of the user's may keep anything, so only its constructor's arguments count.
        own = scheduler.state_dict()
        arguments = inspect.signature(type(scheduler)).parameters.keys() - _PROGRESS_ARGUMENTS
        for name in sorted(arguments & own.keys() & saved.keys()):
            if isinstance(own[name], int | float | str) and own[name] != saved[name]:
                yield name, saved[name], own[name]
    else:
        own = scheduler.state_dict()
        for name in sorted(own.keys() & saved.keys()):
            is_private = name.startswith("_") and name not in ("_milestones", "_schedule_phases")
            if not is_private and name not in _TORCH_NO_SETTINGS and own[name] != saved[name]:
                yield name, saved[name], own[name]
        inner = getattr(scheduler, "_schedulers", ()), saved.get("_schedulers", ())
        for part, its_state in zip(*inner, strict=False):
            yield from changed_schedule(part, its_state)


def changed_function(scheduler: Any, saved: Mapping[str, Any]) -> Iterator[tuple[str, Any, Any]]:
    """`LambdaLR`, which transformers' schedules are, saves no function, only the rates it gave."""
    rates = saved.get("_last_lr", ()) if type(scheduler) is LambdaLR else ()
    if not rates or len(rates) != len(scheduler.lr_lambdas):
        return
    for rate, base, function in zip(rates, saved["base_lrs"], scheduler.lr_lambdas, strict=True):
        own = float(base * function(saved["last_epoch"]))
        if not math.isclose(rate, own, rel_tol=1e-6):
            yield f"lr at step {saved['last_epoch']}", float(rate), own


def can_keep_own(scheduler: object, saved: Mapping[str, Any]) -> bool:
    """torch's are stepped up to the saved count, since many work from the rate before."""
    if isinstance(scheduler, LRScheduler) and not isinstance(scheduler, ReduceLROnPlateau):
        return bool(0 <= getattr(scheduler, "last_epoch", -1) <= saved.get("last_epoch", -1))
    return isinstance(scheduler, OptimizerParamScheduler)


@editing(
    "glue", Scope.CALL, uses=(".optimizer_param_scheduler:OptimizerParamScheduler.load_state_dict",)
)
def load_scheduler_state(scheduler: Any, state: Mapping[str, Any], side: Side | None) -> None:
    """Zeroes a scheduler's step count before a load and steps it after, since Megatron adds the
    saved count to its own, and sets weight decay before it loads that."""
    if isinstance(scheduler, OptimizerParamScheduler):
        flags = {
            "use_checkpoint_opt_param_scheduler": side == "saved",
            "override_opt_param_scheduler": side != "saved",
        }
        scheduler.num_steps = 0
        with temporarily(scheduler, **flags):
            scheduler.load_state_dict(state)
        scheduler.step(0)
    elif side == "own":
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*lr_scheduler.step")  # before the optimizer's
            for _ in range(state["last_epoch"] - scheduler.last_epoch):
                scheduler.step()
    else:
        scheduler.load_state_dict(state)
