"""Borrow the groups in Megatron's `MultiModuleProcessGroupCollection`."""

import contextlib
from collections.abc import Mapping
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from pgkit.arguments import as_timeout
from pgkit.collections.backends import device_of
from pgkit.collections.borrowing import ranks_by_role
from pgkit.collections.collection import ProcessGroupCollection
from pgkit.collections.collective import Collective, gather
from pgkit.collections.communicators import require_distributed
from pgkit.collections.members import Members
from pgkit.collections.module_state import ModuleState, meet
from pgkit.errors import GroupError
from pgkit.layout import Layout
from pgkit.upstream.megatron.multimodule import multi_module_class


def borrow_modules(
    native: object, layouts: Mapping[str, Layout] | None, timeout: timedelta | float | None
) -> ModuleState:
    multi_module_class()
    state = meet(_tell_layouts(native, timeout) if layouts is None else layouts, timeout)
    with state.closing_on_failure("read Megatron's collections"):
        held, rank = _held_in(native), dist.get_rank()
        placed = [name for name, layout in state.layouts.items() if rank in layout.ranks]
        if sorted(held) != placed:
            raise GroupError(
                f"Rank {rank} has groups for {sorted(held)}, but the layouts put it in {placed}. "
                "Give it the groups of each module that it is in, and layouts= for all modules."
            )
    state.open_each(lambda name, layout: _borrow(held[name], layout), lent=list(held.values()))
    return state


def _held_in(native: Any) -> dict[str, object]:
    if not isinstance(native, multi_module_class()):
        raise GroupError(
            f"{native!r} is not a MultiModuleProcessGroupCollection. Pass one, or use "
            "ProcessGroupCollection.from_megatron() for a single collection."
        )
    # A module that this rank is not in may be listed, with no groups.
    return {name: own for name, own in native.items() if own and ranks_by_role(vars(own))}


def _borrow(native: object, layout: Layout) -> ProcessGroupCollection:
    if not isinstance(native, ProcessGroupCollection):
        return ProcessGroupCollection.from_megatron(native, layout=layout)
    if native.layout != layout:
        raise GroupError(f"The groups are those of {native.layout!r}, not {layout!r}. Pass that.")
    return native


def _tell_layouts(native: object, timeout: timedelta | float | None) -> dict[str, Layout]:
    """Every module's layout, as the first of its ranks works it out. The whole world calls."""
    require_distributed()
    wait = None if timeout is None else as_timeout(timeout)
    world = Members(range(dist.get_world_size()), device_of(), wait, None)
    with contextlib.closing(world):
        with Collective(world, GroupError).checking("work out the modules' layouts"):
            own = {name: _layout_in(groups) for name, groups in _held_in(native).items()}
        told = gather(own, world.group()) if len(world.ranks) > 1 else {0: own}
    return {name: layout for theirs in reversed(told.values()) for name, layout in theirs.items()}


def _layout_in(native: object) -> Layout:
    if isinstance(native, ProcessGroupCollection):
        return native.layout
    with ProcessGroupCollection.from_megatron(native) as borrowed:
        return borrowed.layout
