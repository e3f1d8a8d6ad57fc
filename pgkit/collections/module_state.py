"""What a `ModuleGroups` holds, and how the ranks of all its modules make and close it together."""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from datetime import timedelta
from typing import Any

import attrs
import torch
import torch.distributed as dist

from pgkit.arguments import as_timeout, require_layout
from pgkit.collections.backends import checked_backend, current_gpu, runs_on_nccl
from pgkit.collections.borrowing import checked_device
from pgkit.collections.collection import ProcessGroupCollection, close_collection
from pgkit.collections.collective import Collective, is_verdict_of
from pgkit.collections.communicators import Communicators, require_distributed
from pgkit.collections.members import Members
from pgkit.collections.options import read_options
from pgkit.errors import GroupError, LayoutError, PgkitError, is_absence
from pgkit.layout import Layout
from pgkit.layout.ranks import describe_ranks

EXAMPLE = '{"vision": Layout(4), "language": Layout(4, tp=2)}'


@attrs.define(eq=False)
class ModuleState:
    """The inside of a `ModuleGroups`.

    Attributes:
        layouts: Of all modules, in the order of their names.
        members: The ranks of any module, which vote together.
        own: The collections of the modules that this rank is in.
        made: Those of them that `close` closes.
    """

    layouts: dict[str, Layout]
    members: Members
    own: dict[str, ProcessGroupCollection] = attrs.Factory(dict)
    made: list[ProcessGroupCollection] = attrs.Factory(list)
    closed: bool = False

    def open_each(
        self, open_one: Callable[[str, Layout], ProcessGroupCollection], lent: Sequence[object] = ()
    ) -> None:
        """All ranks vote after each module, so that none waits in the next for one that failed."""
        for name, layout in self.layouts.items():
            with self.closing_on_failure(f"make the collection of {name!r}"):
                if dist.get_rank() in layout.ranks:
                    groups = self.own[name] = open_one(name, layout)
                    if not any(groups is other for other in lent):
                        self.made.append(groups)

    @contextlib.contextmanager
    def closing_on_failure(self, step: str) -> Iterator[None]:
        """If the block raises on any rank, all close what they have made, and raise."""
        own = None
        try:
            with Collective(self.members, GroupError).checking(step):
                try:
                    yield
                except Exception as error:
                    own = error
                    raise
        except BaseException as error:
            self.close(abort=is_absence(error) or not is_verdict_of(self.members, error))
            if own is None or own is error:
                raise
            # A peer that was connecting to this rank missed the vote. That is not the cause.
            raise own from own.__cause__

    def close(self, *, abort: bool) -> None:
        self.closed = True
        # The stack runs every step, last pushed first, even if one of them raises.
        with contextlib.ExitStack() as steps:
            steps.callback(self.members.close, abort=abort)
            for groups in self.made:
                steps.callback(close_collection, groups, abort=abort)

    def require_open(self) -> None:
        if self.closed:
            raise GroupError("This ModuleGroups is closed. Make a new one with create().")


def _checked_layout(name: str, layout: Layout) -> Layout:
    require_layout(f"layouts[{name!r}]", layout)
    return layout


def meet(
    modules: object,
    timeout: timedelta | float | None,
    backend: str | None = None,
    device: torch.device | str | int | None = None,
    options: object = None,
    read: Callable[[str, Any], Layout] = _checked_layout,
) -> ModuleState:
    """A state with no collection yet, once the ranks of all modules agree on the arguments.

    A rank whose own arguments are bad still meets the ranks that it knows of, to tell them.
    """
    require_distributed()
    layouts, errors = _read_layouts(modules, read)
    ranks = sorted({rank for layout in layouts.values() for rank in layout.ranks})
    if dist.get_rank() not in ranks and not errors:
        raise LayoutError(
            f"Rank {dist.get_rank()} is in no module: they are on ranks {describe_ranks(ranks)}. "
            "Only those ranks make this call."
        )
    terms: dict[str, object] = {f"the layout of {name!r}": repr(layouts[name]) for name in layouts}
    wait = None
    try:
        wait = None if timeout is None else as_timeout(timeout)
        chosen = _device_for(device, checked_backend(backend))
        terms |= {"the kind of device": chosen.type}
        terms |= read_options(options).terms()
    except PgkitError as error:
        errors.append(error)
    if errors:
        told = {"the error in the arguments": str(errors[0])} | terms
        with contextlib.suppress(PgkitError):
            Communicators(ranks or [dist.get_rank()], told, timeout=wait).close()
        raise errors[0]
    with contextlib.closing(Communicators(ranks, terms, backend=backend, timeout=wait)) as meeting:
        return ModuleState(layouts, Members(ranks, chosen, meeting.timeout, None))


def _read_layouts(
    modules: object, read: Callable[[str, Any], Layout]
) -> tuple[dict[str, Layout], list[PgkitError]]:
    """The layouts that can be read, in the order of their names, and the errors of the rest."""
    layouts, errors = dict[str, Layout](), list[PgkitError]()
    if not isinstance(modules, Mapping) or not modules:
        errors.append(LayoutError(f"{modules!r} names no modules. Give a dict, such as {EXAMPLE}."))
        return {"": modules} if isinstance(modules, Layout) else {}, errors
    for name in sorted(modules, key=str):
        if not isinstance(name, str) or not name:
            errors.append(LayoutError(f"{name!r} cannot name a module. Give a word, as a str."))
        try:
            layouts[name] = read(name, modules[name])
        except LayoutError as error:
            errors.append(error)
    return layouts, errors


def _device_for(device: torch.device | str | int | None, backend: str) -> torch.device:
    """Where the votes are held."""
    if device is not None:
        return checked_device(device, None)
    on_gpu = runs_on_nccl(backend) and torch.cuda.is_available()
    return current_gpu() if on_gpu else torch.device("cpu")
