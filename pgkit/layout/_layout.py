"""`Layout`: which ranks form each group."""

import math
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from typing import Any, Self

import attrs

from pgkit._errors import LayoutError, did_you_mean
from pgkit._ranks import placement, whole_number
from pgkit._roles import DEFAULT_ORDER, DENSE_AXES, EXPERT_AXES, ROLES, Role, check_role
from pgkit.layout import _checks

_FORMAT_VERSION = 1


@attrs.frozen
class Coords:
    """A rank's index along each axis. Dense and expert layers cut the same ranks in two ways."""

    tp: int
    cp: int
    dp: int
    pp: int
    expt_tp: int
    ep: int
    expt_dp: int


def _comparable(ranks: Sequence[int]) -> Sequence[int]:
    """The same value for the same ranks, whether they came as a range or a list."""
    if isinstance(ranks, range):
        return ranks
    step = ranks[1] - ranks[0] if len(ranks) > 1 else 1
    evenly_spaced = range(ranks[0], ranks[0] + step * len(ranks), step)
    return evenly_spaced if tuple(evenly_spaced) == ranks else ranks


@attrs.frozen(init=False, repr=False, slots=False)
class Layout:
    """Parallel sizes placed on ranks. Frozen, hashable and picklable; it needs no processes.

    ```python
    layout = Layout(world_size=8, tp=2, pp=2)
    layout.dp                  # 2
    layout.group_of("pp", 1)   # (1, 5)
    ```

    Args:
        world_size: How many ranks the layout has. The default is `len(ranks)` or, without
            `ranks`, the fewest that hold the sizes.
        tp: Tensor-parallel size.
        pp: Pipeline-parallel size.
        cp: Context-parallel size.
        ep: Expert-parallel size.
        expt_tp: Tensor-parallel size inside experts. The default is `tp`.
        vpp: Model chunks per pipeline stage. 1 is the same as `None`.
        order: The axes, from the one whose ranks are neighbours to the slowest.
        ranks: The global ranks to place the layout on. Their order is kept.

    Raises:
        LayoutError: The arguments make no layout. The message says what would fit.
    """

    world_size: int
    tp: int
    pp: int
    cp: int
    ep: int
    expt_tp: int
    vpp: int | None
    order: str
    ranks: Sequence[int] = attrs.field(eq=_comparable)

    def __init__(
        self,
        world_size: int | None = None,
        *,
        tp: int = 1,
        pp: int = 1,
        cp: int = 1,
        ep: int = 1,
        expt_tp: int | None = None,
        vpp: int | None = None,
        order: str = DEFAULT_ORDER,
        ranks: Iterable[int] | None = None,
    ) -> None:
        number = whole_number
        tp, pp, cp, ep = number("tp", tp), number("pp", pp), number("cp", cp), number("ep", ep)
        expt_tp = tp if expt_tp is None else number("expt_tp", expt_tp)
        vpp = None if vpp is None or number("vpp", vpp) == 1 else int(vpp)
        if vpp and pp == 1:
            raise LayoutError(f"vpp={vpp} needs a pipeline. Set pp to 2 or more, or drop vpp.")

        placed = None if ranks is None else placement(ranks)
        if world_size is None:
            world_size = len(placed) if placed else math.lcm(tp * cp, expt_tp * ep) * pp
        world_size = number("world_size", world_size)
        if placed and len(placed) != world_size:
            raise LayoutError(
                f"world_size={world_size}, but ranks lists {len(placed)}. world_size counts the "
                f"layout's own ranks: leave it out, or set it to {len(placed)}."
            )
        _checks.check_divides(
            world_size, {"tp": tp, "cp": cp, "pp": pp}, {"expt_tp": expt_tp, "ep": ep, "pp": pp}
        )
        replicas = world_size // (min(tp * cp, expt_tp * ep) * pp)
        order = _checks.full_order(
            order, {"tp": max(tp, expt_tp), "pp": pp, "dp": replicas, "ep": ep, "cp": cp}
        )
        self.__attrs_init__(
            world_size, tp, pp, cp, ep, expt_tp, vpp, order, placed or range(world_size)
        )
        dense, expert = self._strides(DENSE_AXES)["pp"], self._strides(EXPERT_AXES)["pp"]
        if pp > 1 and dense != expert:
            raise LayoutError(
                f"order={order!r} puts pipeline stages {dense} ranks apart for dense layers and "
                f"{expert} apart for experts. An order that ends in 'pp' fits."
            )

    @property
    def dp(self) -> int:
        """The data-parallel size of dense layers."""
        return self.world_size // (self.tp * self.cp * self.pp)

    @property
    def expt_dp(self) -> int:
        """The data-parallel size of experts."""
        return self.world_size // (self.expt_tp * self.ep * self.pp)

    def groups(self, role: str) -> tuple[tuple[int, ...], ...]:
        """Every group of `role`, as global ranks, in Megatron's order."""
        check_role(role)
        if role not in ROLES:
            return ()
        row = ROLES[role]
        strides = self._strides_for(row)
        offsets = self._offsets(row)
        starts = self._span(strides, [axis for axis in strides if axis not in row.axes])
        return tuple(self._place(start, offsets) for start in starts)

    def group_of(self, role: str, rank: int) -> tuple[int, ...] | None:
        """The group of `role` that holds `rank`, in time proportional to its size.

        `None` if there is none: `embd` on a middle stage, or the role of a feature that is off.
        """
        check_role(role)
        position = self._position(rank)
        if role not in ROLES:
            return None
        row = ROLES[role]
        strides = self._strides_for(row)
        own = sum(self._index(position, axis, strides) * strides[axis] for axis in row.axes)
        offsets = self._offsets(row)
        return self._place(position - own, offsets) if own in offsets else None

    def coords(self, rank: int) -> Coords:
        """The index of global rank `rank` along each axis."""
        position = self._position(rank)
        strides = self._strides(DENSE_AXES) | self._strides(EXPERT_AXES)
        return Coords(**{axis: self._index(position, axis, strides) for axis in strides})

    def to_dict(self) -> dict[str, Any]:
        """The layout as versioned, JSON-ready data."""
        fields = attrs.asdict(self, recurse=False)
        return {"version": _FORMAT_VERSION, **fields, "ranks": self._ranks_if_placed(list)}

    @classmethod
    def from_dict(cls, data: Mapping[str, Any]) -> Self:
        """The inverse of `to_dict`. It also takes a config's section, with keys left out."""
        if not isinstance(data, Mapping):
            raise LayoutError(f"{data!r} is not a mapping. Pass the result of Layout.to_dict().")
        fields = dict(data)
        if (version := fields.pop("version", _FORMAT_VERSION)) != _FORMAT_VERSION:
            raise LayoutError(
                f"The layout has format version {version!r}, and this pgkit reads version "
                f"{_FORMAT_VERSION}. Upgrade pgkit."
            )
        known = attrs.fields_dict(cls)
        for key, value in fields.items():
            if key not in known:
                raise LayoutError(
                    f"{key!r} is not a layout setting.{did_you_mean(key, known)} "
                    f"The settings are {', '.join(known)}."
                )
            if isinstance(value, str) and value.strip().isdecimal():
                fields[key] = int(value)  # as environment variables and quoted YAML give sizes
        return cls(**fields)

    def __repr__(self) -> str:
        defaults = {"tp": 1, "pp": 1, "cp": 1, "ep": 1, "expt_tp": self.tp, "vpp": None}
        shown = {name: getattr(self, name) for name in ("world_size", *defaults, "order")}
        shown["ranks"] = self._ranks_if_placed(_comparable)
        usual: dict[str, object] = {**defaults, "order": DEFAULT_ORDER}
        fields = (f"{name}={value!r}" for name, value in shown.items() if value != usual.get(name))
        return f"Layout({', '.join(fields)})"

    def _repr_svg_(self) -> str | None:
        """What a notebook shows: the picture of `pgkit layout --svg`, with 8 GPUs to a node."""
        from pgkit._drawing.svg import for_notebook

        return for_notebook(self)

    def __reduce__(self) -> tuple[object, ...]:
        return type(self).from_dict, (self.to_dict(),)

    def _ranks_if_placed(self, convert: Any) -> object:
        return None if _comparable(self.ranks) == range(self.world_size) else convert(self.ranks)

    @cached_property
    def _positions(self) -> dict[int, int]:
        return {rank: position for position, rank in enumerate(self.ranks)}

    def _position(self, rank: int) -> int:
        rank = whole_number("rank", rank, least=0)
        try:
            return self.ranks.index(rank) if type(self.ranks) is range else self._positions[rank]
        except (KeyError, ValueError):
            raise LayoutError(
                f"Rank {rank} is not in {self!r}, whose ranks run from "
                f"{self.ranks[0]} to {self.ranks[-1]}."
            ) from None

    def _index(self, position: int, axis: str, strides: Mapping[str, int]) -> int:
        size: int = getattr(self, axis)
        return position // strides[axis] % size

    def _strides(self, grid: Sequence[str]) -> dict[str, int]:
        """How many positions apart neighbours are along each axis of `grid`, fastest first."""
        axis_named = {axis.removeprefix("expt_"): axis for axis in grid}
        strides, stride = {}, 1
        for name in self.order.split("-"):
            if axis := axis_named.get(name):
                strides[axis] = stride
                stride *= getattr(self, axis)
        return strides

    def _strides_for(self, role: Role) -> dict[str, int]:
        return self._strides(DENSE_AXES if set(role.axes) <= set(DENSE_AXES) else EXPERT_AXES)

    def _span(self, strides: Mapping[str, int], axes: Sequence[str]) -> Sequence[int]:
        """The positions reached from 0 along `axes`, ascending."""
        span: Sequence[int] = range(1)
        for axis, stride in strides.items():
            size = getattr(self, axis)
            if axis not in axes or size == 1:
                continue
            if isinstance(span, range) and (len(span) == 1 or span.stop == stride):
                span = range(0, size * stride, stride // len(span))
            else:
                span = [step + inner for step in range(0, size * stride, stride) for inner in span]
        return span

    def _offsets(self, role: Role) -> Sequence[int]:
        span = self._span(self._strides_for(role), role.axes)
        if role.stages == "all" or len(span) == 1:
            return span
        return (span[0], span[-1]) if role.stages == "ends" else span[:1]

    def _place(self, start: int, offsets: Sequence[int]) -> tuple[int, ...]:
        if isinstance(offsets, range):
            return tuple(self.ranks[start : start + offsets.stop : offsets.step])
        return tuple(self.ranks[start + offset] for offset in offsets)
