"""Megatron's precision-aware optimizer, where Transformer Engine is absent or cannot run.

It then gets pgkit's `FusedAdam` in plain torch, which stores what the library's does.
"""

import contextlib
import sys
from collections.abc import Iterator, Mapping

from pgkit.emulation.engine import optimizers
from pgkit.training.building import has_transformer_engine_adam
from pgkit.upstream.bindings import Change
from pgkit.upstream.patches import Scope, find, patch, under

_LIBRARY = "transformer_engine.pytorch.optimizers"
_DISTRIBUTED = ".optimizer.distrib_optimizer"


def _is_new_enough(*version: object) -> bool:
    return True


@patch("emulation", Scope.BUILD, ".optimizer.optimizer_config:is_te_min_version")
def precision_aware_config() -> list[Change]:
    """Lets a config with `use_precision_aware_optimizer` pass Megatron's check for Transformer
    Engine, whose optimizers are pgkit's own in `sys.modules` meanwhile."""
    return [(find(".optimizer.optimizer_config"), {"is_te_min_version": _is_new_enough})]


@patch(
    "emulation",
    Scope.CALL,
    *under(".optimizer:", "Adam", "USING_PYTORCH_OPTIMIZER", "is_te_min_version"),
    *under(f"{_DISTRIBUTED}:", "Adam", "HAVE_APEX_OR_TE"),
    where_present=(f"{_DISTRIBUTED}:USING_TE_OPTIMIZER",),
)
def precision_aware_adam() -> list[Change]:
    """Takes pgkit's `FusedAdam` for Transformer Engine's, while a precision-aware optimizer is
    built without that library, and while it saves or loads its own state."""
    adam = {"Adam": optimizers.FusedAdam}
    return [
        (
            find(".optimizer"),
            adam | {"USING_PYTORCH_OPTIMIZER": False, "is_te_min_version": _is_new_enough},
        ),
        (find(_DISTRIBUTED), adam | {"HAVE_APEX_OR_TE": True, "USING_TE_OPTIMIZER": True}),
    ]


def _lacks_the_library(settings: Mapping[str, object]) -> bool:
    return bool(settings.get("use_precision_aware_optimizer")) and not has_transformer_engine_adam()


@contextlib.contextmanager
def checking_config(settings: Mapping[str, object]) -> Iterator[None]:
    """Enter it around Megatron's checks of an `OptimizerConfig` with these fields."""
    with contextlib.ExitStack() as stack:
        if _lacks_the_library(settings):
            stack.enter_context(precision_aware_config())
            if _LIBRARY not in sys.modules:
                sys.modules[_LIBRARY] = optimizers
                stack.callback(sys.modules.pop, _LIBRARY)
        yield


@contextlib.contextmanager
def with_its_adam(settings: Mapping[str, object]) -> Iterator[None]:
    """Enter it, inside `activate()`, wherever Megatron asks which Adam this optimizer has."""
    needs_it = _lacks_the_library(settings) and not settings.get("optimizer_cpu_offload")
    with precision_aware_adam() if needs_it else contextlib.nullcontext():
        yield
