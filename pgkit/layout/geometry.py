"""Which positions in a layout's list of ranks form each group."""

import math
from collections.abc import Collection, Iterator, Sequence
from typing import TYPE_CHECKING

from pgkit.layout.roles import DENSE_AXES, EXPERT_AXES, ROLES, split_role, twin_of

if TYPE_CHECKING:
    from pgkit.layout import Layout

# The part of gtp_remat that also cuts sequences, and so is part of cp as well.
_SEQUENCE = "gtp_sequence_shards"
_ACROSS_SEQUENCE_SHARDS = {
    "cp",
    "tp_cp",
    "tp_dp_cp",
    "dp_cp_gtp_remat",
    "gtp_remat",
    "mp",
    "intra_dist_opt",
}
_ONLY_EXPERTS = frozenset(EXPERT_AXES) - frozenset(DENSE_AXES) | {"expt_gtp_remat"}
_PARTS = ("intra_dp_cp", "intra_expt_dp")


class Grid:
    """Positions laid out along axes of these sizes, fastest first."""

    def __init__(self, sizes: dict[str, int]) -> None:
        self.sizes, self.strides, stride = sizes, {}, 1
        for axis, size in sizes.items():
            self.strides[axis] = stride
            stride *= size
        self._long = [(axis, self.strides[axis], size) for axis, size in sizes.items() if size > 1]

    def index(self, position: int, axis: str) -> int:
        return position // self.strides[axis] % self.sizes[axis]

    def span(self, axes: Collection[str]) -> Sequence[int]:
        """The positions reached from 0 along `axes`, ascending."""
        span: Sequence[int] = range(1)
        for axis, stride, size in self._long:
            if axis not in axes:
                continue
            if isinstance(span, range) and (len(span) == 1 or span.stop == stride):
                span = range(0, size * stride, stride // len(span))
            else:
                span = [step + inner for step in range(0, size * stride, stride) for inner in span]
        return span

    def through(self, position: int, axes: Collection[str]) -> Sequence[int]:
        """The positions that differ from `position` only along `axes`."""
        for axis, stride, size in self._long:
            if axis in axes:
                position -= position // stride % size * stride
        return _moved(self.span(axes), position)


def _moved(span: Sequence[int], start: int) -> Sequence[int]:
    if isinstance(span, range):
        return range(start, start + span.stop, span.step)
    return [start + offset for offset in span]


class Geometry:
    """Dense layers and experts cut the same positions into two grids."""

    def __init__(self, layout: "Layout") -> None:
        self._layout, shards = layout, layout.gtp_sequence_shards
        dense: dict[str, int] = {}
        expert: dict[str, int] = {}
        for name in layout.order.split("-"):
            if name in DENSE_AXES:
                dense[name] = getattr(layout, name)
            if name != "cp":
                axis = name if name in EXPERT_AXES else f"expt_{name}"
                expert[axis] = getattr(layout, axis)
            if name == "cp":
                dense["gtp_remat"] = layout.gtp_remat
            if name == "ep":
                expert["expt_gtp_remat"] = layout.expt_gtp_remat
        if shards > 1:
            dense = {"tp": layout.tp, _SEQUENCE: shards, "gtp_remat": layout.gtp_remat // shards}
            dense |= {"cp": layout.cp // shards, "dp": layout.dp, "pp": layout.pp}
        self.dense, self.expert = Grid(dense), Grid(expert)

    def coords(self, position: int) -> dict[str, int]:
        at = {axis: self.dense.index(position, axis) for axis in DENSE_AXES}
        if (shards := self._layout.gtp_sequence_shards) > 1:
            at["cp"] = at["cp"] * shards + self.dense.index(position, _SEQUENCE)
        return at | {axis: self.expert.index(position, axis) for axis in EXPERT_AXES}

    def groups(self, role: str) -> Iterator[Sequence[int]]:
        """All groups of `role`, ordered by their first positions as in Megatron."""
        layout = self._layout
        if self._is_straight(role) and ROLES[role].stages == "all":
            grid, axes = self._axes_of(role)
            span, starts = grid.span(axes), grid.span(grid.sizes.keys() - axes)
            yield from (_moved(span, start) for start in starts)
            return
        placed = bytearray(layout.world_size)
        for position, done in enumerate(placed):
            if not done and (group := self.group_at(role, position)):
                for member in group:
                    placed[member] = True
                yield group

    def group_at(self, role: str, position: int) -> Sequence[int] | None:
        if not self._is_straight(role):
            return self._part_at(role, position)
        grid, axes = self._axes_of(role)
        group = grid.through(position, axes)
        if ROLES[role].stages == "all":
            return group
        stages = getattr(self._layout, f"{role}_stages")
        stages = usual_stages(role, len(group)) if stages is None else stages
        chosen = [group[stage] for stage in stages]
        return chosen if position in chosen else None

    def _is_straight(self, role: str) -> bool:
        """Whether its groups run the whole length of some axes."""
        if role == "intra_dist_opt":
            return self._layout.expt_optimizer_instances == 1
        return role in ROLES and (role not in _PARTS or bool(twin_of(role, self._layout)))

    def _axes_of(self, role: str) -> tuple[Grid, set[str]]:
        axes = {*ROLES[role].axes, ROLES[role].remat or ""}
        if role in _ACROSS_SEQUENCE_SHARDS:
            axes.add(_SEQUENCE)
        return self.dense if _ONLY_EXPERTS.isdisjoint(axes) else self.expert, axes

    def _part_at(self, name: str, position: int) -> Sequence[int]:
        """The group at `position` of a role whose groups are parts of another role's."""
        role, key = split_role(name)
        if role == "intra_dist_opt":
            replicas, axes = self._part_at("intra_expt_dp", position), ROLES["tp_ep_pp"].axes
            return sorted(p for replica in replicas for p in self.expert.through(replica, axes))
        if role == "dynamic_tp_cp":
            lane = self._part_at(f"dynamic_cp[{key}]", position)
            return sorted(p for member in lane for p in self.dense.through(member, ["tp"]))
        whole, step, size = self._cut(role, key or 0)
        group = self.group_at(whole, position) or ()
        at = group.index(position)
        first = at - at // step % size * step
        return group[first : first + size * step : step]

    def _cut(self, role: str, key: int) -> tuple[str, int, int]:
        """The role that is cut, the step between members of a part, and a part's size."""
        layout = self._layout
        if role == "hcp":
            levels = layout.hcp or ()
            return "cp", math.prod(levels[:key]), levels[key]
        if role == "dynamic_cp":
            return "dp_cp", 1, key
        dense, expert = layout.optimizer_instances, layout.expt_optimizer_instances
        # With as many instances for both, Megatron joins the dense ones over the experts' group.
        if "expt" in role or (role == "inter_dist_opt" and dense == expert):
            whole, instances, inside = "expt_dp", expert, layout.expt_dp // expert
        else:
            whole, instances, inside = "dp_cp", dense, layout.dp * layout.cp // dense
        return (whole, 1, inside) if role in _PARTS else (whole, inside, instances)


def usual_stages(role: str, pp: int) -> tuple[int, ...]:
    return (0, pp - 1) if ROLES[role].stages == "ends" and pp > 1 else (0,)
