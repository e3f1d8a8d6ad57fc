"""`ProcessGroupCollection`."""

import os
import weakref
from collections.abc import Mapping
from contextlib import AbstractContextManager
from datetime import timedelta
from types import TracebackType
from typing import Any, NoReturn, Self, TypeVar

import torch
import torch.distributed as dist
from torch.distributed import ProcessGroup
from torch.distributed.device_mesh import DeviceMesh

from pgkit.arguments import require_layout, require_whole_weights
from pgkit.collections import audit, borrowing, device_mesh
from pgkit.collections.activation import Activation, active_collection, mpu_state
from pgkit.collections.backends import real_backend
from pgkit.collections.communicators import require_distributed
from pgkit.collections.members import Members
from pgkit.collections.state import GroupState, open_roles
from pgkit.errors import GroupError, LayoutError, MissingGroupError, did_you_mean
from pgkit.layout import Layout
from pgkit.layout.roles import ALL_ROLES, DENSE_AXES, EXPERT_AXES
from pgkit.rng.streams import RandomStreams
from pgkit.upstream.megatron import parallel_state, quiet
from pgkit.upstream.megatron.parallel_state import NATIVE_ROLES, NativeCollection

open_collections: "weakref.WeakSet[ProcessGroupCollection]" = weakref.WeakSet()
_Collection = TypeVar("_Collection", bound="ProcessGroupCollection")
_SHARDING = ("gtp_remat", "expt_gtp_remat")


class _ReadOnlyError(GroupError, AttributeError):
    pass


class NotPicklableError(GroupError, TypeError):
    pass


class ProcessGroupCollection(NativeCollection):  # type: ignore[misc]
    """One rank's process groups for one layout. Megatron takes it as `pg_collection=`.

    Each role is an attribute: `.tp`, `.pp`, `.dp_cp`, `.ep`, `.expt_tp` and the rest. It is a real
    `ProcessGroup`, even of size 1, or `None` where this rank is no member. A collection cannot be
    changed after it is made.

    `create` makes and owns the groups. The constructor borrows yours, checks them against each
    other without communicating, and never destroys them.

    Args:
        layout: The layout of the borrowed groups, if it has `vpp` or is not an evenly spaced grid.
        device: Where models live. The default is the current GPU for NCCL, else the CPU.
        **groups: A group for each role that you need. Asking for another is an error.
    """

    # Roles live in __dict__, where Megatron looks for them with vars(). The rest must not.
    __slots__ = ("_state",)
    _state: GroupState

    tp: ProcessGroup
    pp: ProcessGroup
    cp: ProcessGroup
    dp: ProcessGroup
    dp_cp: ProcessGroup
    ep: ProcessGroup
    expt_tp: ProcessGroup
    expt_dp: ProcessGroup

    def __init__(
        self,
        *,
        layout: Layout | None = None,
        device: torch.device | str | int | None = None,
        **groups: object,
    ) -> None:
        require_distributed()
        roles = borrowing.checked_roles(groups, layout)
        first = next((group for group in roles.values() if isinstance(group, ProcessGroup)), None)
        vpp = layout.vpp if layout else None
        _start(self, GroupState(roles, borrowing.checked_device(device, first), layout, vpp))

    @classmethod
    def create(
        cls,
        layout: Layout,
        *,
        backend: str | None = None,
        timeout: timedelta | float | None = None,
        device: torch.device | str | int | None = None,
        options: Mapping[str, Mapping[str, object]] | str | os.PathLike[str] | None = None,
    ) -> Self:
        """Create the groups of `layout`. Its members call this, and no other rank does.

        Args:
            layout: The same on every member.
            backend: The default is that of torch's default group.
            timeout: Seconds or a `timedelta`, for the members to come and for each collective.
                The default is torch's for the backend.
            device: Where models live. The default is the current GPU for NCCL, else the CPU.
            options: By role, its `backend`, `timeout`, `high_priority`, `sharp` and NCCL's own
                fields, such as `max_ctas`; and `gloo` or `all_gather`, for a second communicator.
                Or the path of a YAML file that has those, such as Megatron's.

        Raises:
            LayoutError: On every member, if they disagree. The message names the difference.
            GroupError: If some members do not come in time. The message names them.
        """
        if isinstance(layout, Mapping) and any(isinstance(v, Layout) for v in layout.values()):
            raise LayoutError(
                "A collection has one layout. For several, use ModuleGroups.create()."
            )
        require_layout("layout", layout)
        return open_collection(cls, layout, backend, timeout, device, options, {})

    @classmethod
    def from_mpu(cls) -> "ProcessGroupCollection":
        """Borrow the groups in Megatron's globals.

        Calls return one collection, so one `.rng`, until `destroy_model_parallel`. Inside
        `activate()`, the globals are the active collection's, and that is the result.
        """
        groups = active_collection() or mpu_collection()
        if groups is None:
            raise MissingGroupError(
                "Megatron's global groups are unset. Call mpu.initialize_model_parallel() first, "
                "or use ProcessGroupCollection.create(layout)."
            )
        audit.note_fallback("from_mpu")
        return groups

    @classmethod
    def from_megatron(cls, native: object, *, layout: Layout | None = None) -> Self:
        """Borrow the groups in one of Megatron's own `ProcessGroupCollection` objects."""
        if not isinstance(native, NativeCollection):
            raise GroupError(f"{native!r} is not a Megatron ProcessGroupCollection. Pass one.")
        return cls(layout=layout, **{r: g for r, g in vars(native).items() if r in ALL_ROLES})

    @classmethod
    def from_device_mesh(
        cls,
        mesh: DeviceMesh,
        *,
        ep: int | None = None,
        expt_tp: int | None = None,
        vpp: int | None = None,
        timeout: timedelta | float | None = None,
    ) -> Self:
        """Borrow a mesh's groups, and create those for Megatron's other roles. Its ranks all call.

        Args:
            mesh: Its dimensions are named from `pp`, `dp`, `cp` and `tp`, or from `pp`, `expt_dp`,
                `ep` and `expt_tp`.
            ep: As in `Layout`.
            expt_tp: As in `Layout`.
            vpp: As in `Layout`.
            timeout: As in `create`.
        """
        layout = device_mesh.layout_of(mesh, ep, expt_tp, vpp)
        given = {name: mesh.get_group(name) for name in mesh.mesh_dim_names or ()}
        backend = real_backend(given.values())
        given = borrowing.checked_roles(given, layout)
        return open_collection(cls, layout, backend, timeout, mesh.device_type, None, given)

    def to_device_mesh(self, *, expert: bool = False) -> DeviceMesh:
        """A mesh over `pp`, `dp`, `cp` and `tp` on this collection's own groups.

        Args:
            expert: Give the experts' mesh instead: `pp`, `expt_dp`, `ep` and `expt_tp`.
        """
        groups = {axis: getattr(self, axis) for axis in (EXPERT_AXES if expert else DENSE_AXES)}
        return device_mesh.mesh_of(self.layout, groups, self.device)

    @property
    def layout(self) -> Layout:
        """The layout. Unlike the collection it can be pickled, and it outlives `close()`."""
        return self._state.layout()

    @property
    def device(self) -> torch.device:
        """Where this rank's models live."""
        return self._state.device

    @property
    def rng(self) -> RandomStreams:
        """This rank's random streams."""
        return state_of(self).streams

    def activate(self) -> AbstractContextManager["ProcessGroupCollection"]:
        """Inside the block, Megatron's global reads answer with this collection.

        Its random streams, once seeded, are the live ones. On a CPU collection, Megatron's CUDA
        calls land on the CPU. Blocks nest, hold for the whole process, and put everything back.
        """
        return Activation(self, state_of(self))

    def close(self) -> None:
        """Wait for background work, then destroy the groups that this collection made.

        A second call does nothing. gloo frees a group's threads and sockets with the last
        reference to it, so drop the models and optimizers that were built on the collection too.
        """
        close_collection(self, abort=False)

    def __enter__(self) -> Self:
        state_of(self)
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        self.close()

    def __getattr__(self, name: str) -> Any:
        if name not in ALL_ROLES:
            raise AttributeError(f"A collection has no {name!r}.{did_you_mean(name, ALL_ROLES)}")
        roles = state_of(self).roles
        if name not in roles:
            raise MissingGroupError(
                f"This collection has no {name} group. Pass {name}=... when you borrow groups, "
                "or have ProcessGroupCollection.create(layout) make them all."
            )
        return roles[name]

    def __setattr__(self, name: str, value: object = None) -> NoReturn:
        raise _ReadOnlyError(
            f"A collection cannot be changed, so {name!r} stays as it is. Make a new one, "
            "or change copy.copy(groups), which is one of Megatron's own."
        )

    __delattr__ = __setattr__
    __eq__ = object.__eq__
    __hash__ = object.__hash__

    def __copy__(self) -> object:
        state_of(self)
        return NativeCollection(**vars(self))  # Megatron assigns to its copies

    def __deepcopy__(self, memo: dict[int, object]) -> Self:
        memo.update({id(group): group for group in vars(self).values() if group is not None})
        return self

    def __reduce_ex__(self, protocol: object) -> NoReturn:
        raise NotPicklableError(
            "A ProcessGroupCollection holds live communicators and cannot be pickled. Pickle its "
            ".layout, and pass that to ProcessGroupCollection.create()."
        )

    def __repr__(self) -> str:
        state = self._state
        held = state.known_layout or ", ".join(borrowing.ranks_by_role(vars(self)))
        return f"<ProcessGroupCollection {held} {'closed' if state.closed else state.device}>"


def open_collection(
    kind: type[_Collection],
    layout: Layout,
    backend: str | None,
    timeout: timedelta | float | None,
    device: torch.device | str | int | None,
    options: object,
    given: dict[str, Any],
) -> _Collection:
    """A collection that borrows the roles `given`, and creates and owns the rest."""
    chosen = None if device is None else borrowing.checked_device(device, None)
    roles, owner = open_roles(layout, backend, timeout, options, given)
    chosen = chosen or borrowing.device_for(map(roles.__getitem__, DENSE_AXES))
    groups = kind.__new__(kind)
    _start(groups, GroupState(roles, chosen, layout, layout.vpp, owner))
    return groups


def state_of(groups: ProcessGroupCollection, *, closed_ok: bool = False) -> GroupState:
    """The one way in to a collection's inner state."""
    state = groups._state  # noqa: SLF001
    if state.closed and not closed_ok:
        raise GroupError(
            "This collection is closed. Make a new one with ProcessGroupCollection.create()."
        )
    return state


def members_of(groups: ProcessGroupCollection) -> Members:
    state = state_of(groups)
    require_whole_weights(*(group.size() for role in _SHARDING if (group := state.roles[role])))
    return state.members


def require_roles(groups: ProcessGroupCollection, *roles: str) -> None:
    """Name a missing role now. Megatron would later, and advise passing `None`, the world."""
    for role in roles:
        getattr(groups, role)


def close_collection(groups: ProcessGroupCollection, *, abort: bool) -> None:
    """With `abort`, wait for no peer and no open collective."""
    if not (state := state_of(groups, closed_ok=True)).closed:
        try:
            state.close(abort)
        finally:
            groups.__dict__.clear()
            open_collections.discard(groups)


def _start(groups: ProcessGroupCollection, state: GroupState) -> None:
    created = state.owner is not None
    state.roles = borrowing.with_defaults(state.roles, state.known_layout, created=created)
    object.__setattr__(groups, "_state", state)
    groups.__dict__.update({r: state.roles[r] for r in NATIVE_ROLES if r in state.roles})
    open_collections.add(groups)
    quiet.hide_warnings(on_cpu=state.device.type == "cpu")


def mpu_collection() -> ProcessGroupCollection | None:
    """The collection of `initialize_model_parallel`'s groups, whatever is active."""
    held = mpu_state()
    notes = parallel_state.notes_on(held)
    if notes is None or not dist.is_initialized():
        return None
    groups = notes.get("collection")
    if groups not in open_collections:
        groups = notes["collection"] = ProcessGroupCollection(**parallel_state.roles_in(held))
        state_of(groups).vpp = parallel_state.vpp_in(held)
        state_of(groups).mpu_globals = parallel_state.without_notes(held)
    return groups
