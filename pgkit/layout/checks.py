"""Turn what a user passed to `Layout` into clean values, or say what would fit."""

import math
from collections.abc import Iterable, Mapping, Set
from typing import TYPE_CHECKING, Any

from pgkit.errors import LayoutError, did_you_mean
from pgkit.layout.geometry import Geometry, usual_stages
from pgkit.layout.ranks import divisors, whole_number
from pgkit.layout.roles import DEFAULT_ORDER, dynamic_cp_sizes

if TYPE_CHECKING:
    from pgkit.layout import Layout

_LISTS = ("hcp", "embd_stages", "pos_embd_stages")
_MAX_LEVELS = 32


def unquoted(name: str, value: object) -> Any:
    """Parse a setting that an environment variable or YAML gave as "2", "true" or "[2, 2]"."""
    if name in _LISTS and isinstance(value, str):
        value = value.strip("[]() ").replace(",", " ").split()
    if name in _LISTS and _is_list(value):
        return [unquoted("", each) for each in _listed(name, value)]
    if not isinstance(value, str):
        return value
    text = value.strip().lower()
    whole = text.removeprefix("-").isdecimal()
    return int(text) if whole else {"true": True, "false": False}.get(text, value)


def flag(name: str, value: object) -> bool:
    if not isinstance(value, int) or value not in (0, 1):
        raise LayoutError(f"{name}={value!r} is neither True nor False. Give one of those.")
    return bool(value)


def levels(hcp: object, cp: int) -> tuple[int, ...] | None:
    sizes = () if hcp is None else tuple(whole_number("hcp", n) for n in _listed("hcp", hcp))
    if len(sizes) > _MAX_LEVELS:
        raise LayoutError(f"hcp has {len(sizes)} levels. Give at most {_MAX_LEVELS}.")
    if sizes and math.prod(sizes) != cp:
        raise LayoutError(
            f"hcp={list(sizes)} multiplies to {math.prod(sizes)}, but cp={cp}. "
            f"Set cp={math.prod(sizes)}, or give sizes whose product is {cp}."
        )
    return sizes or None


def stages(role: str, given: object, pp: int) -> tuple[int, ...] | None:
    """The stages of `role`, or `None` if they are the default. Negative ones count from the end."""
    if given is None:
        return None
    name = f"{role}_stages"
    asked = [whole_number(name, stage, least=-pp) for stage in _listed(name, given)]
    if beyond := [stage for stage in asked if stage >= pp]:
        raise LayoutError(f"{name} has stage {beyond[0]}. With pp={pp}, give 0 to {pp - 1}.")
    chosen = tuple(sorted({stage % pp for stage in asked}))
    return None if chosen == usual_stages(role, pp) else chosen


def sequence_shards(given: object, cp: int, gtp_remat: int) -> int:
    shards = whole_number("gtp_sequence_shards", given)
    if cp % shards or gtp_remat % shards:
        raise LayoutError(
            f"gtp_sequence_shards={shards} must divide both cp={cp} and gtp_remat={gtp_remat}. "
            f"Give one of {divisors(math.gcd(cp, gtp_remat))}."
        )
    return shards


def _is_list(value: object) -> bool:
    return isinstance(value, Iterable) and not isinstance(value, str | bytes | Set | Mapping)


def _listed(name: str, value: object) -> list[object]:
    if not (isinstance(value, Iterable) and _is_list(value)):
        raise LayoutError(f"{name}={value!r} is not a list. Give a list of ints.")
    return list(value)


def check_divides(world_size: int, dense: Mapping[str, int], expert: Mapping[str, int]) -> None:
    step = math.lcm(math.prod(dense.values()), math.prod(expert.values()))
    for grid in (dense, expert):
        if world_size % (product := math.prod(grid.values())):
            sizes = {axis: size for axis, size in grid.items() if size > 1 or "gtp" not in axis}
            below = max(world_size // step, 1) * step
            raise LayoutError(
                f"world_size={world_size} is not a multiple of {'*'.join(sizes)} = "
                f"{'*'.join(map(str, sizes.values()))} = {product}. "
                f"World sizes {below} and {below + step} fit."
            )


def check_features(layout: "Layout") -> None:
    dense, expert = layout.optimizer_instances, layout.expt_optimizer_instances
    replicas = layout.dp * layout.cp
    if max(dense, expert) > 1 and max(layout.gtp_remat, layout.expt_gtp_remat) > 1:
        raise LayoutError(
            "Megatron cannot combine several optimizer_instances with gtp_remat or "
            "expt_gtp_remat. Set one or the other to 1."
        )
    if replicas % dense or layout.expt_dp % expert:
        asked = f"optimizer_instances={dense}"
        asked += f" and expt_optimizer_instances={expert}" * (dense != expert)
        raise LayoutError(
            f"{asked} must divide dp*cp = {replicas} and expt_dp = {layout.expt_dp}. "
            f"Give one of {divisors(math.gcd(replicas, layout.expt_dp))}, or more ranks."
        )
    if layout.min_dynamic_cp > 1 and not layout.dynamic_cp:
        raise LayoutError(f"min_dynamic_cp={layout.min_dynamic_cp} needs dynamic_cp=True. Set it.")
    if layout.dynamic_cp and layout.min_dynamic_cp not in (sizes := dynamic_cp_sizes(replicas)):
        raise LayoutError(
            f"min_dynamic_cp={layout.min_dynamic_cp} is not a size that dp*cp = {replicas} is cut "
            f"into. Give one of {sizes}."
        )
    if layout.dynamic_cp and max(layout.gtp_sequence_shards, layout.gtp_remat) > 1:
        raise LayoutError("dynamic_cp=True cannot be combined with gtp_remat. Drop one of them.")


def check_stages_agree(layout: "Layout", geometry: Geometry) -> None:
    dense, expert = geometry.dense.strides["pp"], geometry.expert.strides["pp"]
    if layout.pp > 1 and dense != expert:
        raise LayoutError(
            f"order={layout.order!r} puts pipeline stages {dense} ranks apart for dense layers and "
            f"{expert} apart for experts. An order that ends in 'pp' fits."
        )


def full_order(order: object, sizes: Mapping[str, int], sharded: bool) -> str:
    """`order` in lower case, with the size-1 axes that it leaves out appended.

    The axis of `sharded` weights follows cp or ep. Without those, Megatron puts it after tp.
    """
    example = f"Join axes with '-', fastest first, as in {DEFAULT_ORDER!r}."
    if not isinstance(order, str):
        raise LayoutError(f"order={order!r} is not a string. {example}")
    axes = [axis.strip() for axis in order.lower().split("-")]
    for index, axis in enumerate(axes):
        if axis not in sizes:
            raise LayoutError(
                f"order={order!r} names {axis!r}, which is not an axis."
                f"{did_you_mean(axis, sizes)} {example}"
            )
        if axis in axes[:index]:
            raise LayoutError(f"order={order!r} names {axis!r} twice. {example}")
    absent = [axis for axis in sizes if axis not in axes]
    for axis in absent:
        if sizes[axis] > 1:
            raise LayoutError(
                f"order={order!r} leaves out {axis!r}, whose size is {sizes[axis]}. {example}"
            )
    early = [axis for axis in absent if sharded and axis in ("cp", "ep")]
    at = axes.index("tp") + 1 if "tp" in axes else 0
    return "-".join(dict.fromkeys([*axes[:at], *early, *axes[at:], *absent]))
