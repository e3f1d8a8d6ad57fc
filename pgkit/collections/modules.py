"""`ModuleGroups`."""

import os
from collections.abc import Iterator, Mapping
from datetime import timedelta
from types import TracebackType
from typing import TYPE_CHECKING, Any, NoReturn, Self

import torch
import torch.distributed as dist

from pgkit.collections import borrowing
from pgkit.collections.backends import real_backend
from pgkit.collections.collection import NotPicklableError, ProcessGroupCollection, open_collection
from pgkit.collections.hyper_comm_grid import LentGrid, groups_in, layout_of
from pgkit.collections.module_borrowing import borrow_modules
from pgkit.collections.module_state import EXAMPLE, ModuleState, meet
from pgkit.errors import GroupError, LayoutError, MissingGroupError, did_you_mean
from pgkit.layout import Layout
from pgkit.layout.ranks import describe_ranks
from pgkit.upstream.megatron.multimodule import multi_module_class


class _UnknownModuleError(LayoutError, KeyError):
    __str__ = Exception.__str__  # a KeyError puts its message in quotes


class ModuleGroups(Mapping[str, ProcessGroupCollection | None]):
    """A collection for each module of a model. Their ranks may be the same, overlap or be apart.

    `groups["vision"]` is that module's `ProcessGroupCollection`, or `None` on a rank that is not
    its member. Every rank has every name, in alphabetical order. Make one with `create`.
    """

    _state: ModuleState

    def __init__(self, *args: object, **kwargs: object) -> None:
        raise GroupError(f"Make a ModuleGroups with ModuleGroups.create({EXAMPLE}).")

    @classmethod
    def create(
        cls,
        layouts: Mapping[str, Layout],
        *,
        backend: str | None = None,
        timeout: timedelta | float | None = None,
        device: torch.device | str | int | None = None,
        options: Mapping[str, Mapping[str, object]] | str | os.PathLike[str] | None = None,
    ) -> Self:
        """Create each module's groups. The ranks of any module call this, and no other rank does.

        The keywords are those of `ProcessGroupCollection.create`, and hold for all modules.

        Args:
            layouts: By the module's name. They are the same on every rank, in any order.

        Raises:
            LayoutError: On every rank, if they disagree. The message names the difference.
            GroupError: If some ranks do not come in time, or fail to create their groups.
        """
        state = meet(layouts, timeout, backend, device, options)
        state.open_each(
            lambda _, layout: ProcessGroupCollection.create(
                layout, backend=backend, timeout=timeout, device=device, options=options
            )
        )
        return cls._holding(state)

    @classmethod
    def from_megatron(
        cls,
        native: Any,
        *,
        layouts: Mapping[str, Layout] | None = None,
        timeout: timedelta | float | None = None,
    ) -> Self:
        """Borrow the groups in Megatron's `MultiModuleProcessGroupCollection`, from 0.17 on.

        Args:
            native: It has the modules that this rank is in.
            layouts: Those of all modules. With them, the ranks of any module call this. Without
                them, all ranks of the world do, and tell each other what their groups show.
            timeout: As in `create`.
        """
        return cls._holding(borrow_modules(native, layouts, timeout))

    @classmethod
    def from_hyper_comm_grids(
        cls, grids: Mapping[str, Any], *, timeout: timedelta | float | None = None
    ) -> Self:
        """Borrow the groups that each grid has, and create the rest. The ranks of any grid call.

        Args:
            grids: A `HyperCommGrid` for each module, with dimensions named from `tp`, `cp`, `dp`
                and `pp`. A view named `expert` may have `expt_tp`, `ep`, `expt_dp` and `pp`.
            timeout: As in `create`.
        """

        def complete(name: str, layout: Layout) -> ProcessGroupCollection:
            given = borrowing.checked_roles(groups_in(grids[name], layout), layout)
            backend = real_backend(given.values()) or grids[name].backend
            return open_collection(
                ProcessGroupCollection, layout, backend, timeout, None, None, given
            )

        state = meet(grids, timeout, read=layout_of)
        state.open_each(complete)
        return cls._holding(state)

    def to_megatron(self, *, language_model_module_name: str | None = "language") -> Any:
        """Megatron's `MultiModuleProcessGroupCollection` of this rank's modules, from 0.17 on.

        Args:
            language_model_module_name: The module that computes the loss, if there is one.
        """
        kind, language = multi_module_class(), language_model_module_name
        self._state.require_open()
        if language is not None and language not in self:
            raise LayoutError(
                f"No module is named {language!r}. Pass language_model_module_name= as one of "
                f"{', '.join(map(repr, self))}, or as None."
            )
        return kind(dict(self._state.own), language if language in self._state.own else None)

    def to_hyper_comm_grids(self) -> dict[str, Any]:
        """A `HyperCommGrid` for each module, on these very groups: Megatron's `module_to_grid_map`.

        Each module must be on consecutive ranks, and together they must cover the world.
        """
        self._state.require_open()
        if len(ranks := self._state.members.ranks) < dist.get_world_size():
            raise LayoutError(
                f"The modules are on ranks {describe_ranks(ranks)}, but Megatron's "
                f"code for grids waits for all {dist.get_world_size()} ranks of the world. Put "
                "every rank in a module."
            )
        return {name: LentGrid(name, layout, self[name]) for name, layout in self.layouts.items()}

    @property
    def layouts(self) -> dict[str, Layout]:
        """Every module's layout, also where this rank is no member. They outlive `close()`."""
        return dict(self._state.layouts)

    def close(self) -> None:
        """Close the collections that this made. A second call does nothing."""
        self._state.close(abort=False)

    def __enter__(self) -> Self:
        self._state.require_open()
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        self.close()

    def __getitem__(self, name: str) -> ProcessGroupCollection | None:
        if name not in self._state.layouts:
            raise _UnknownModuleError(
                f"No module is named {name!r}.{did_you_mean(name, self._state.layouts)} "
                f"The modules are {', '.join(map(repr, self))}."
            )
        return self._state.own.get(name)

    def __iter__(self) -> Iterator[str]:
        return iter(self._state.layouts)

    def __len__(self) -> int:
        return len(self._state.layouts)

    if not TYPE_CHECKING:  # a visible __getattr__ would hide typos from users' type checkers

        def __getattr__(self, name: str) -> NoReturn:
            if name.startswith("_"):
                raise AttributeError(name)
            module = name if name in self._state.layouts else next(iter(self))
            raise MissingGroupError(
                f"A ModuleGroups has no {name!r}.{did_you_mean(name, dir(ModuleGroups))} For a "
                f'module\'s groups and their methods, use its collection, as in groups["{module}"].'
            )

    __eq__ = object.__eq__
    __hash__ = object.__hash__

    def __copy__(self) -> Self:
        return self

    def __deepcopy__(self, memo: dict[int, object]) -> Self:
        return self

    def __reduce_ex__(self, protocol: object) -> NoReturn:
        raise NotPicklableError(
            "A ModuleGroups holds live communicators and cannot be pickled. Pickle its .layouts, "
            "and pass that to ModuleGroups.create()."
        )

    def __repr__(self) -> str:
        return f"<ModuleGroups {self._state.layouts}{' closed' * self._state.closed}>"

    @classmethod
    def _holding(cls, state: ModuleState) -> Self:
        groups = cls.__new__(cls)
        vars(groups)["_state"] = state
        return groups


def module_state_of(groups: ModuleGroups) -> ModuleState:
    """The one way in to the inner state of an open `ModuleGroups`."""
    state: ModuleState = vars(groups)["_state"]
    state.require_open()
    return state
