"""`Layout`: which ranks form each group.

A pickled `Layout` names this file, so the file keeps its name.
"""

import math
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from typing import Any, Self

import attrs

from pgkit.errors import LayoutError, did_you_mean
from pgkit.layout import checks, megatron_names
from pgkit.layout.geometry import Geometry
from pgkit.layout.ranks import placement, whole_number
from pgkit.layout.roles import DEFAULT_ORDER, ROLES, check_role, feature_roles, split_role

# Version 2 adds the settings after `ranks`. A layout that uses none is still written as version 1.
_FORMAT_VERSIONS = (1, 2)
_IN_VERSION_1 = ("world_size", "tp", "pp", "cp", "ep", "expt_tp", "vpp", "order", "ranks")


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
        optimizer_instances: How many whole copies of the distributed optimizer's state there are.
            Each is sharded over `intra_dp_cp`, and `inter_dist_opt` joins them.
        hcp: The sizes of the levels of hierarchical context parallelism, innermost first. Their
            product is `cp`.
        dynamic_cp: Whether to cut `dp_cp` into groups of every size that Megatron's dynamic, or
            hybrid, context parallelism may ask for.
        min_dynamic_cp: The smallest of those sizes.
        embd_stages: The pipeline stages in `embd`. The default is the first and the last.
        pos_embd_stages: The pipeline stages in `pos_embd`. The default is the first.
        expt_optimizer_instances: The default is `optimizer_instances`.
        gtp_remat: The size of the axis over which Megatron 0.19 and later can shard dense weights.
        expt_gtp_remat: The same for experts.
        gtp_sequence_shards: How much of `gtp_remat` also cuts sequences. `cp` includes it.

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
    optimizer_instances: int
    hcp: tuple[int, ...] | None
    dynamic_cp: bool
    min_dynamic_cp: int
    embd_stages: tuple[int, ...] | None
    pos_embd_stages: tuple[int, ...] | None
    expt_optimizer_instances: int
    gtp_remat: int
    expt_gtp_remat: int
    gtp_sequence_shards: int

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
        optimizer_instances: int = 1,
        hcp: Iterable[int] | None = None,
        dynamic_cp: bool = False,
        min_dynamic_cp: int = 1,
        embd_stages: Iterable[int] | None = None,
        pos_embd_stages: Iterable[int] | None = None,
        expt_optimizer_instances: int | None = None,
        gtp_remat: int = 1,
        expt_gtp_remat: int = 1,
        gtp_sequence_shards: int = 1,
    ) -> None:
        number = whole_number
        tp, pp, cp, ep = number("tp", tp), number("pp", pp), number("cp", cp), number("ep", ep)
        expt_tp = tp if expt_tp is None else number("expt_tp", expt_tp)
        vpp = None if vpp is None or number("vpp", vpp) == 1 else int(vpp)
        if vpp and pp == 1:
            raise LayoutError(f"vpp={vpp} needs a pipeline. Set pp to 2 or more, or drop vpp.")
        instances = expt_instances = number("optimizer_instances", optimizer_instances)
        if expt_optimizer_instances is not None:
            expt_instances = number("expt_optimizer_instances", expt_optimizer_instances)
        remat, expt_remat = number("gtp_remat", gtp_remat), number("expt_gtp_remat", expt_gtp_remat)
        shards = checks.sequence_shards(gtp_sequence_shards, cp, remat)
        dense = {"tp": tp, "cp": cp, "pp": pp, "gtp_remat": remat // shards}
        expert = {"expt_tp": expt_tp, "ep": ep, "pp": pp, "expt_gtp_remat": expt_remat}
        replica, expt_replica = math.prod(dense.values()), math.prod(expert.values())

        placed = None if ranks is None else placement(ranks)
        if world_size is None:
            for_instances = (tp * pp * instances, expt_replica * expt_instances)
            world_size = len(placed) if placed else math.lcm(replica, *for_instances)
        world_size = number("world_size", world_size)
        if placed and len(placed) != world_size:
            raise LayoutError(
                f"world_size={world_size}, but ranks lists {len(placed)}. world_size counts the "
                f"layout's own ranks: leave it out, or set it to {len(placed)}."
            )
        checks.check_divides(world_size, dense, expert)
        replicas = world_size // min(replica, expt_replica)
        sizes = {"tp": max(tp, expt_tp), "pp": pp, "dp": replicas, "ep": ep, "cp": cp}
        order = checks.full_order(order, sizes, sharded=max(remat, expt_remat) > 1)
        self.__attrs_init__(
            world_size=world_size,
            tp=tp,
            pp=pp,
            cp=cp,
            ep=ep,
            expt_tp=expt_tp,
            vpp=vpp,
            order=order,
            ranks=placed or range(world_size),
            optimizer_instances=instances,
            hcp=checks.levels(hcp, cp),
            dynamic_cp=checks.flag("dynamic_cp", dynamic_cp),
            min_dynamic_cp=number("min_dynamic_cp", min_dynamic_cp),
            embd_stages=checks.stages("embd", embd_stages, pp),
            pos_embd_stages=checks.stages("pos_embd", pos_embd_stages, pp),
            expt_optimizer_instances=expt_instances,
            gtp_remat=remat,
            expt_gtp_remat=expt_remat,
            gtp_sequence_shards=shards,
        )
        checks.check_features(self)
        checks.check_stages_agree(self, self._geometry)

    @classmethod
    def from_config(cls, config: object, world_size: int | None = None) -> Self:
        """The layout whose sizes a Megatron config, its `args` or a dict of either has.

        ```python
        Layout.from_config({"tensor_model_parallel_size": 2}, world_size=8).dp  # 4
        ```

        Args:
            config: Settings that do not bear on groups are passed over.
            world_size: The default is the config's or, if it has none, the fewest that hold it.
        """
        return cls.from_dict(megatron_names.settings_in(config, world_size))

    @property
    def dp(self) -> int:
        """The data-parallel size of dense layers."""
        remat = self.gtp_remat // self.gtp_sequence_shards
        return self.world_size // (self.tp * self.cp * self.pp * remat)

    @property
    def expt_dp(self) -> int:
        """The data-parallel size of experts."""
        return self.world_size // (self.expt_tp * self.ep * self.pp * self.expt_gtp_remat)

    def groups(self, role: str) -> tuple[tuple[int, ...], ...]:
        """Every group of `role`, as global ranks, in Megatron's order.

        Where a rank has several groups of a role, name one as a collection indexes it: `"hcp[0]"`
        by its level, and `"dynamic_cp[4]"` by its size.
        """
        return tuple(map(self._place, self._geometry.groups(role))) if self._has(role) else ()

    def group_of(self, role: str, rank: int) -> tuple[int, ...] | None:
        """The group of `role` that holds `rank`, in time proportional to its size.

        `None` if there is none: `embd` on a middle stage, or the role of a feature that is off.
        """
        held, position = self._has(role), self._position(rank)
        group = self._geometry.group_at(role, position) if held else None
        return self._place(group) if group else None

    def coords(self, rank: int) -> Coords:
        """The index of global rank `rank` along each axis."""
        return Coords(**self._geometry.coords(self._position(rank)))

    def to_dict(self) -> dict[str, Any]:
        """The layout as versioned, JSON-ready data."""
        fields = {name: getattr(self, name) for name in _IN_VERSION_1}
        fields["ranks"] = self._ranks_if_placed(list)
        later = {
            name: list(value) if isinstance(value, tuple) else value
            for name, value in self._unusual().items()
            if name not in fields
        }
        return {"version": 2 if later else 1, **fields, **later}

    @classmethod
    def from_dict(cls, data: Mapping[str, object]) -> Self:
        """The inverse of `to_dict`. It also takes a config's section, with keys left out."""
        if not isinstance(data, Mapping):
            raise LayoutError(f"{data!r} is not a mapping. Pass the result of Layout.to_dict().")
        fields = dict(data)
        if (version := fields.pop("version", 1)) not in _FORMAT_VERSIONS:
            raise LayoutError(
                f"The layout has format version {version!r}, and this pgkit reads up to version "
                f"{_FORMAT_VERSIONS[-1]}. Upgrade pgkit."
            )
        known = attrs.fields_dict(cls)
        for key in fields:
            if key not in known:
                raise LayoutError(
                    f"{key!r} is not a layout setting.{did_you_mean(key, known)} "
                    f"The settings are {', '.join(known)}."
                )
        return cls(**{key: checks.unquoted(key, value) for key, value in fields.items()})

    def __repr__(self) -> str:
        return f"Layout({', '.join(f'{k}={v!r}' for k, v in self._unusual().items())})"

    def _repr_svg_(self) -> str | None:
        """What a notebook shows: the picture of `pgkit layout --svg`, with 8 GPUs to a node."""
        from pgkit.layout.drawing.svg import for_notebook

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

    @cached_property
    def _geometry(self) -> Geometry:
        return Geometry(self)

    def _unusual(self) -> dict[str, object]:
        """The settings that are not at their defaults."""
        usual = Layout.__init__.__kwdefaults__ or {}
        usual = usual | {"expt_tp": self.tp, "expt_optimizer_instances": self.optimizer_instances}
        held = {name: getattr(self, name) for name in attrs.fields_dict(Layout)}
        held["ranks"] = self._ranks_if_placed(_comparable)
        return {name: value for name, value in held.items() if value != usual.get(name)}

    def _has(self, name: str) -> bool:
        if isinstance(name, str) and (name in ROLES or name in feature_roles(self)):
            return True
        role, _ = split_role(name)
        check_role(role)
        if several := [own for own in feature_roles(self) if split_role(own)[0] == role]:
            raise LayoutError(f"{name!r} is not one group of a rank. Give one of {several}.")
        return False

    def _place(self, positions: Sequence[int]) -> tuple[int, ...]:
        if isinstance(positions, range):
            return tuple(self.ranks[positions.start : positions.stop : positions.step])
        if self.ranks == range(self.world_size):
            return tuple(positions)
        return tuple(map(self.ranks.__getitem__, positions))
