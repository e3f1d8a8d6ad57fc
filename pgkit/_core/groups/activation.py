"""The process-wide stack of active collections."""

from types import TracebackType
from typing import TYPE_CHECKING

import attrs
from torch.distributed import ProcessGroup

from pgkit._core.compat.bindings import Bindings
from pgkit._core.compat.megatron import cpu, parallel_state
from pgkit._core.compat.megatron.fixes import all_fixes
from pgkit._core.groups.state import GroupState
from pgkit._core.rng.streams import StreamState, use
from pgkit._errors import GroupError

if TYPE_CHECKING:
    from pgkit._core.groups.collection import ProcessGroupCollection

_stack: list["Activation"] = []


def active_collection() -> "ProcessGroupCollection | None":
    return _stack[-1].groups if _stack else None


def mpu_state() -> dict[str, object]:
    """Megatron's globals as they are outside every `activate()` block."""
    return parallel_state.snapshot() | (_stack[0].bindings.hidden() if _stack else {})


def _active_members() -> ProcessGroup:
    return _stack[-1].state.members.group()


_FIXES = all_fixes(_active_members)


@attrs.define(eq=False)
class Activation:
    """One `activate()` block."""

    groups: "ProcessGroupCollection"
    state: GroupState
    bindings: Bindings = attrs.Factory(lambda self: self.state.bindings, takes_self=True)
    _outer: list[tuple[bool, StreamState | None]] = attrs.Factory(list)

    def __enter__(self) -> "ProcessGroupCollection":
        if not _stack:
            _FIXES.__enter__()
        _stack.append(self)
        self.bindings.__enter__()
        on_cpu = self.state.device.type == "cpu"
        self._outer.append((cpu.switch(on_cpu), use(self.state.stream_state)))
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
        if not _stack:
            _FIXES.__exit__()
