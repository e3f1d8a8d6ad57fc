"""Translate between a layout and Megatron's `HyperCommGrid`."""

import contextlib
from collections.abc import Iterator
from typing import Any

from torch.distributed import ProcessGroup

from pgkit.collections.collection import ProcessGroupCollection
from pgkit.collections.device_mesh import with_usual_axes
from pgkit.errors import LayoutError, did_you_mean
from pgkit.layout import Layout
from pgkit.layout.ranks import abbreviate
from pgkit.layout.roles import DENSE_AXES, EXPERT_AXES, ROLES
from pgkit.upstream.megatron.multimodule import EXPERT_VIEW, HAS_VIEWS, HyperCommGrid

# The roles whose groups run the whole length of their axes, given one optimizer instance.
_GRID_ROLES = (
    *DENSE_AXES,
    *("dp_cp", "tp_cp", "tp_dp", "tp_dp_cp", "mp", "intra_dist_opt"),
    *("expt_tp", "ep", "expt_dp", "tp_ep", "tp_ep_pp"),
)


def _roles_of(layout: Layout) -> list[str]:
    in_parts = layout.expt_optimizer_instances > 1
    return [role for role in _GRID_ROLES if not (in_parts and role == "intra_dist_opt")]


def _is_dense(role: str) -> bool:
    return set(ROLES[role].axes) <= set(DENSE_AXES)


def _in_order(layout: Layout, axes: tuple[str, ...]) -> list[str]:
    order = layout.order.split("-")
    return sorted(axes, key=lambda axis: order.index(axis.removeprefix("expt_")))


class LentGrid(HyperCommGrid):  # type: ignore[misc]
    """A grid that answers with a collection's groups. Its `destroy` leaves those alone."""

    def __init__(self, name: str, layout: Layout, groups: ProcessGroupCollection | None) -> None:
        first = layout.ranks[0]
        if list(layout.ranks) != list(range(first, first + layout.world_size)):
            raise LayoutError(
                f"The module {name!r} is on ranks {abbreviate(layout.ranks)}, but a HyperCommGrid "
                "has consecutive ranks in rising order. Give its layout ranks=range(first, end)."
            )
        if max(layout.gtp_remat, layout.expt_gtp_remat) > 1:
            raise LayoutError(
                f"The module {name!r} has gtp_remat or expt_gtp_remat above 1, which pgkit does "
                "not put in a HyperCommGrid. Set both to 1."
            )
        # Before there were views, Megatron's optimizer looked for ep among the dense axes.
        with_ep = not HAS_VIEWS and (layout.ep, layout.expt_tp) == (1, layout.tp)
        dims = _in_order(layout, (*DENSE_AXES, "ep") if with_ep else DENSE_AXES)
        super().__init__([getattr(layout, dim) for dim in dims], dims, first)
        if HAS_VIEWS:
            dims = _in_order(layout, EXPERT_AXES)
            self.register_view(EXPERT_VIEW, [getattr(layout, dim) for dim in dims], dims, ["pp"])
        self._groups = groups
        self._role_with = {frozenset(ROLES[role].axes): role for role in _roles_of(layout)}

    def get_pg(self, dims: str | list[str], **view: Any) -> ProcessGroup | None:
        """As in Megatron, the answer is `None` on a rank that is not in the grid."""
        try:
            own: ProcessGroup | None = super().get_pg(dims, **view)
        except KeyError:
            axes = frozenset([dims] if isinstance(dims, str) else dims)
            if not HAS_VIEWS:
                axes = axes - {"ep"} or axes
            known = EXPERT_AXES if view.get("view") == EXPERT_VIEW else self.dim_names
            is_ours = view.get("view") in (None, "base", EXPERT_VIEW) and axes <= set(known)
            if not is_ours or axes not in self._role_with:
                raise
            own = self._groups and getattr(self._groups, self._role_with[axes])
        return own


def layout_of(name: str, grid: Any) -> Layout:
    if not isinstance(grid, HyperCommGrid):
        raise LayoutError(f"The module {name!r} has {grid!r}, which is no HyperCommGrid. Pass one.")
    size = dict(zip(grid.dim_names, map(int, grid.shape), strict=True))
    for dim in size:
        if dim not in DENSE_AXES and size[dim] > 1:
            raise LayoutError(
                f"The grid of {name!r} has the dimension {dim!r}, which is not one of "
                f"{', '.join(DENSE_AXES)}.{did_you_mean(dim, DENSE_AXES)} Experts go in a view "
                f"named {EXPERT_VIEW!r}, which needs megatron-core 0.19 or later."
            )
    experts = _expert_ranks(grid)
    settings: dict[str, Any] = {axis: size.get(axis, 1) for axis in ("tp", "cp", "pp")}
    if experts:
        settings |= {axis: len(experts.get(axis, [[0]])[0]) for axis in ("ep", "expt_tp")}
    settings["ranks"] = range(grid.rank_offset, grid.rank_offset + int(grid.size))
    for order in _orders([dim for dim in size if dim in DENSE_AXES]):
        with contextlib.suppress(LayoutError):
            layout = Layout(order=order, **settings)
            if all(list(map(list, layout.groups(axis))) == own for axis, own in experts.items()):
                return layout
    raise LayoutError(
        f"No layout has both the grid of {name!r} and its view {EXPERT_VIEW!r}. Name the view's "
        f"dimensions from {', '.join(EXPERT_AXES)}, in the order of the grid's own."
    )


def groups_in(grid: Any, layout: Layout) -> dict[str, object]:
    """The groups that were created in `grid`, by role."""
    found = {}
    for role in _roles_of(layout):
        if _is_dense(role) or HAS_VIEWS:
            view = {} if _is_dense(role) else {"view": EXPERT_VIEW}
            with contextlib.suppress(KeyError, ValueError):  # it lacks the group, or a dimension
                found[role] = grid.get_pg(list(ROLES[role].axes), **view)
    return found


def _expert_ranks(grid: Any) -> dict[str, list[list[int]]]:
    found = {}
    for axis in EXPERT_AXES if HAS_VIEWS else ():
        with contextlib.suppress(KeyError, ValueError):  # it lacks the view, or this dimension
            found[axis] = grid.get_rank_enum(axis, view=EXPERT_VIEW)
    return found


def _orders(dims: list[str]) -> Iterator[str]:
    """The orders that keep that of `dims`, first with ep in its usual place."""
    usual = with_usual_axes(dims)
    yield "-".join(usual)
    dense = [axis for axis in usual if axis != "ep"]
    for place in range(len(usual)):
        yield "-".join([*dense[:place], "ep", *dense[place:]])
