"""Megatron's classes for a model of several modules, and the bridges between those modules."""

import contextlib
from importlib import import_module
from typing import Any

from megatron.core import __version__, process_groups_config

from pgkit.errors import ConfigError
from pgkit.upstream.megatron import quiet
from pgkit.upstream.megatron.versions import MEGATRON
from pgkit.upstream.patches import Feature, Scope, wrapping

HAS_VIEWS = MEGATRON >= (0, 19)
EXPERT_VIEW = "expert"  # the name by which Megatron's `get_mimo_optimizer` asks for it

# Otherwise the first `activate()` would import these, with warnings and under the other patches.
with quiet.while_importing():
    HyperCommGrid: Any = import_module("megatron.core.hyper_comm_grid").HyperCommGrid
    with contextlib.suppress(ImportError):  # the patches below say what is missing
        import_module("megatron.core.pipeline_parallel.bridge_communicator")
        if MEGATRON >= (0, 18):
            import_module("megatron.core.models.mimo.comm.colocated_communicator")


def multi_module_class() -> Any:
    if not hasattr(process_groups_config, "MultiModuleProcessGroupCollection"):
        raise ConfigError(
            f"MultiModuleProcessGroupCollection needs megatron-core 0.17 or later, and this is "
            f"{__version__}. Upgrade it, or pass Megatron one module's collection."
        )
    return process_groups_config.MultiModuleProcessGroupCollection


class _OnGloo:
    """`torch.distributed`, but the groups that it makes are gloo's."""

    def __init__(self, stock: Any) -> None:
        self._stock = stock

    def __getattr__(self, name: str) -> Any:
        found = getattr(self._stock, name)
        if name in ("new_group", "new_subgroups_by_enumeration"):
            return lambda *args, **kwargs: found(*args, **kwargs | {"backend": "gloo"})
        return found


@wrapping(
    "emulation", Scope.CPU, ".pipeline_parallel.bridge_communicator:dist", needed_by=Feature()
)
def bridge_on_gloo(stock: Any) -> object:
    """Gives gloo to the bridge between modules on separate ranks, which asks for NCCL."""
    return _OnGloo(stock)


@wrapping(
    "emulation",
    Scope.CPU,
    ".models.mimo.comm.colocated_communicator:dist",
    since=(0, 18),
    needed_by=Feature(),
)
def colocated_bridge_on_gloo(stock: Any) -> object:
    """Gives gloo to the bridge between modules on the same ranks, which asks for NCCL."""
    return _OnGloo(stock)
