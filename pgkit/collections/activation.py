"""The process-wide stack of active collections."""

import functools
from types import TracebackType
from typing import TYPE_CHECKING

import attrs
import torch
from torch.distributed import ProcessGroup

from pgkit.collections.state import GroupState
from pgkit.emulation import cpu
from pgkit.errors import GroupError
from pgkit.rng.streams import StreamState, use
from pgkit.upstream.bindings import Bindings
from pgkit.upstream.megatron import corrections, fixes, padding, parallel_state, resuming  # noqa: F401
from pgkit.upstream.megatron.model_calls import after_language_model_init, with_inner_modules
from pgkit.upstream.patches import PatchError, PatchSet, Scope
from pgkit.upstream.torch.calls import Context, call_within

if TYPE_CHECKING:
    from pgkit.collections.collection import ProcessGroupCollection

_stack: list["Activation"] = []


def active_collection() -> "ProcessGroupCollection | None":
    return _stack[-1].groups if _stack else None


def mpu_state() -> dict[str, object]:
    """Megatron's globals as they are outside every `activate()` block."""
    return parallel_state.snapshot() | (_stack[0].bindings.hidden() if _stack else {})


def _active_members() -> ProcessGroup | None:
    return _stack[-1].state.members.group() if _stack else None


def keep_on_collection(chunk: torch.nn.Module, groups: "ProcessGroupCollection") -> None:
    """Have `chunk` and its main parts activate `groups` whenever they are called outside it."""
    for module in with_inner_modules(chunk):
        call_within(module, functools.partial(_switch_to, groups))


def _switch_to(groups: "ProcessGroupCollection") -> Context | None:
    if _stack:
        is_live = groups is _stack[-1].groups or groups is _stack[-1].in_place_of
    else:
        is_live = groups is (parallel_state.notes_on(mpu_state()) or {}).get("collection")
    return None if is_live else groups.activate


def _keep_if_given_one(model: torch.nn.Module, pg_collection: "ProcessGroupCollection") -> None:
    if hasattr(pg_collection, "activate"):  # it may be None, or one of Megatron's own
        keep_on_collection(model, pg_collection)


# Importing the modules above has registered these. `replace_mpu()` holds them too.
MEGATRON_PATCHES = PatchSet(
    Scope.ACTIVATE,
    {
        fixes.optimizer_on_part_of_the_world: _active_members,
        after_language_model_init: _keep_if_given_one,
    },
)


@attrs.define(eq=False)
class Activation:
    """One `activate()` block.

    Attributes:
        in_place_of: A collection of the same ranks, whose models are to run on this one.
    """

    groups: "ProcessGroupCollection"
    state: GroupState
    in_place_of: "ProcessGroupCollection | None" = None
    bindings: Bindings = attrs.Factory(lambda self: self.state.bindings, takes_self=True)
    _outer: list[tuple[bool, StreamState | None]] = attrs.Factory(list)

    def __enter__(self) -> "ProcessGroupCollection":
        MEGATRON_PATCHES.__enter__()
        try:
            was_on_cpu = cpu.switch(self.state.device.type == "cpu")
        except PatchError:
            MEGATRON_PATCHES.__exit__()
            raise
        _stack.append(self)
        self.bindings.__enter__()
        self._outer.append((was_on_cpu, use(self.state.stream_state)))
        return self.groups

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        if not _stack or _stack[-1] is not self:
            raise GroupError(
                "activate() blocks ended out of order. They are process-wide: nest them, "
                "and do not enter them from several threads at once."
            )
        on_cpu, streams = self._outer.pop()
        use(streams)
        cpu.switch(on_cpu)
        self.bindings.__exit__()
        _stack.pop()
        MEGATRON_PATCHES.__exit__()
