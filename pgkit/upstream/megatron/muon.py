"""What Megatron's Muon needs in order to be found, and to see each matrix whole."""

import importlib
import importlib.util
import sys
from collections.abc import Mapping

from megatron.core import optimizer as megatron_optimizer
from torch import Tensor

from pgkit.upstream.patches import Scope, editing, find

_MODULE = ".optimizer.emerging_optimizers"
_FOUND = "HAVE_EMERGING_OPTIMIZERS"
_PACKAGE = "emerging_optimizers"


def has_muon() -> bool:
    """Whether Megatron can use the package. It needs Megatron 0.18 or later."""
    if not megatron_optimizer.HAVE_EMERGING_OPTIMIZERS and importlib.util.find_spec(_PACKAGE):
        find_released_muon()
    return bool(megatron_optimizer.HAVE_EMERGING_OPTIMIZERS)


@editing("glue", Scope.PROCESS, f".optimizer:{_FOUND}", f"{_MODULE}:{_FOUND}", since=(0, 21))
def find_released_muon() -> None:
    """Imports Megatron's Muon again, once `get_optimizer` is asked for it. Megatron takes
    `emerging-optimizers` 0.3 to be missing, because it looks for SOAP under a later name."""
    later_name = f"{_PACKAGE}.legacy_soap"
    try:
        if not importlib.util.find_spec(later_name):
            sys.modules[later_name] = importlib.import_module(f"{_PACKAGE}.soap")
    except ImportError:
        return
    megatron_optimizer.HAVE_EMERGING_OPTIMIZERS = getattr(importlib.reload(find(_MODULE)), _FOUND)


def coefficient_types() -> set[str]:
    """Megatron has no setting for the coefficients of the type "custom"."""
    return set(find(_MODULE).get_supported_coefficient_types()) - {"custom"}


def is_split_over_expert_tp(name: str) -> bool:
    """Megatron's Muon picks the group that it gathers a parameter over by this rule."""
    return "experts" in name and "shared" not in name


@editing("glue", Scope.OBJECT)
def mark_split_axes(axes: Mapping[Tensor, int]) -> None:
    """Gives each matrix the `partition_dim` that its checkpoint shards show, since Muon gathers it
    along that axis. Transformer Engine marks even a whole weight as split on axis 0."""
    for parameter, axis in axes.items():
        vars(parameter)["partition_dim"] = axis
