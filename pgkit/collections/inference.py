"""Check one rank's borrowed groups against each other, and find the layout behind them."""

import contextlib
import itertools
import math
from collections.abc import Iterator, Mapping, Sequence

from pgkit.errors import GroupError, LayoutError
from pgkit.layout import Layout
from pgkit.layout.roles import (
    DEFAULT_ORDER,
    DENSE_AXES,
    EXPERT_AXES,
    ROLES,
    feature_roles,
    split_role,
)

RanksByRole = Mapping[str, tuple[int, ...]]


def _plain(held: RanksByRole) -> RanksByRole:
    """The roles whose ranks follow from the sizes and the order alone."""
    sharded = _shards_weights(held)
    return {
        role: ranks
        for role, ranks in held.items()
        if role in ROLES
        and ROLES[role].stages == "all"
        and not role.startswith("intra_")
        and "gtp" not in role
        and not (sharded and (ROLES[role].remat or role == "dp_cp"))
    }


def _shards_weights(held: RanksByRole) -> bool:
    return any(len(held.get(role, ())) > 1 for role in ("gtp_remat", "expt_gtp_remat"))


def check_consistent(held: RanksByRole) -> None:
    """Raise unless the groups nest, cross and multiply as the groups of one layout do."""
    plain = _plain(held)
    for (a, ranks_a), (b, ranks_b) in itertools.permutations(plain.items(), 2):
        axes_a, axes_b = set(ROLES[a].axes), set(ROLES[b].axes)
        one_grid = any(axes_a | axes_b <= set(grid) for grid in (DENSE_AXES, EXPERT_AXES))
        if axes_a <= axes_b and not set(ranks_a) <= set(ranks_b):
            raise GroupError(f"{a}={ranks_a} must lie inside {b}={ranks_b}. Check both groups.")
        if one_grid and not axes_a & axes_b and len(set(ranks_a) & set(ranks_b)) > 1:
            raise GroupError(
                f"{a}={ranks_a} and {b}={ranks_b} must have only this rank in common. "
                "Check both groups."
            )
    for role, ranks in plain.items():
        axes = ROLES[role].axes
        if all(axis in plain for axis in axes):
            size = math.prod(len(plain[axis]) for axis in axes)
            if len(ranks) != size:
                raise GroupError(
                    f"{role}={ranks} has {len(ranks)} ranks, but {'*'.join(axes)} is {size}. "
                    f"Pass a {role} group of {size}."
                )
    if all(axis in plain for axis in (*DENSE_AXES, *EXPERT_AXES)) and not _shards_weights(held):
        dense, expert = (
            math.prod(len(plain[axis]) for axis in grid) for grid in (DENSE_AXES, EXPERT_AXES)
        )
        if dense != expert:
            raise GroupError(
                f"tp*cp*dp*pp is {dense}, but expt_tp*ep*expt_dp*pp is {expert}. "
                "Dense and expert groups must cover the same ranks."
            )
    for role in ("embd", "pos_embd"):
        if role in held and "pp" in held and not set(held[role]) <= set(held["pp"]):
            raise GroupError(
                f"{role}={held[role]} must lie inside pp={held['pp']}. Check both groups."
            )


def instance_counts(held: RanksByRole, layout: Layout | None) -> dict[str, int]:
    """The number of optimizer instances that the layout, and each group that shows it, implies."""
    size, counts = {role: len(ranks) for role, ranks in held.items()}, {}
    if layout and layout.optimizer_instances > 1:  # 1 is the default, so it proves nothing
        counts["the layout"] = layout.optimizer_instances
    if "inter_dist_opt" in size:
        counts["inter_dist_opt"] = size["inter_dist_opt"]
    if not _shards_weights(held):
        if {"dp_cp", "intra_dp_cp"} <= size.keys():
            counts["intra_dp_cp"] = size["dp_cp"] // size["intra_dp_cp"]
        if not counts and {"dp_cp", "intra_dist_opt"} <= size.keys():
            replicas = set(held["dp_cp"]) & set(held["intra_dist_opt"])
            counts["intra_dist_opt"] = size["dp_cp"] // len(replicas)
    return counts


def first_mismatch(layout: Layout, held: RanksByRole, rank: int) -> str | None:
    """The first role whose ranks are not what `layout` gives `rank`."""
    wrong = (role for role, ranks in _plain(held).items() if layout.group_of(role, rank) != ranks)
    return next(wrong, None)


def infer_layout(held: RanksByRole, rank: int, vpp: int | None) -> Layout:
    """The layout that gives `rank` these groups. An axis that none of them spans has size 1."""
    size = {role: len(ranks) for role, ranks in held.items()}
    tp = size.get("tp", 1)
    cp = size.get("cp") or (size["dp_cp"] // size["dp"] if {"dp", "dp_cp"} <= set(size) else 1)
    sequence_shards = len(set(held.get("gtp_remat", ())) & set(held.get("cp", ()))) or 1
    for ranks in _possible_members(held, rank):
        for order in itertools.permutations(DEFAULT_ORDER.split("-")):
            try:
                layout = Layout(
                    tp=tp,
                    pp=size.get("pp", 1),
                    cp=cp,
                    ep=size.get("ep", 1),
                    expt_tp=size.get("expt_tp"),
                    vpp=vpp,
                    order="-".join(order),
                    ranks=ranks,
                    gtp_remat=size.get("gtp_remat", 1),
                    expt_gtp_remat=size.get("expt_gtp_remat", 1),
                    gtp_sequence_shards=sequence_shards,
                )
            except LayoutError:
                continue
            if first_mismatch(layout, held, rank) is None:
                return _with_features(layout, held, rank)
    raise GroupError(
        f"No layout could be worked out from the borrowed groups {dict(_plain(held))}. "
        "Pass it as ProcessGroupCollection(..., layout=Layout(..., ranks=[...]))."
    )


def _with_features(layout: Layout, held: RanksByRole, rank: int) -> Layout:
    """Add each feature whose groups are those that a layout would have.

    `embd_stages` is left out: a rank outside `embd` cannot see it, so members would disagree.
    """

    def keys(role: str) -> list[int]:
        return sorted(key or 0 for own, key in map(split_role, held) if own == role)

    dense = len(held.get("inter_dist_opt", ())) or 1
    expert = layout.expt_dp // len(held["intra_expt_dp"]) if "intra_expt_dp" in held else dense
    features: list[dict[str, object]] = [
        {"optimizer_instances": dense, "expt_optimizer_instances": expert},
        {"hcp": [len(held[f"hcp[{level}]"]) for level in keys("hcp")]},
    ]
    if sizes := keys("dynamic_cp"):
        features.append({"dynamic_cp": True, "min_dynamic_cp": sizes[0]})
    for settings in features:
        with contextlib.suppress(LayoutError):
            richer = Layout.from_dict(layout.to_dict() | settings)
            names = held.keys() & feature_roles(richer)
            if all(richer.group_of(name, rank) == held[name] for name in names):
                layout = richer
    return layout


def _possible_members(held: RanksByRole, rank: int) -> Iterator[Sequence[int]]:
    if "intra_dist_opt" in held and not held.keys() & {"inter_dist_opt", "inter_expt_dist_opt"}:
        yield held["intra_dist_opt"]
    # On an evenly spaced grid, steps along the axes add up to every member.
    replicas = ["dp_cp"] if "dp_cp" in held else ["dp", "cp"]
    for axes in (["tp", "pp", *replicas], EXPERT_AXES):
        members = {rank}
        for axis in axes:
            members = {
                member + peer - rank for member in members for peer in held.get(axis, [rank])
            }
        yield sorted(members)
