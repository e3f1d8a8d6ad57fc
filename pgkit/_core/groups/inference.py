"""Check one rank's borrowed groups against each other, and find the layout behind them."""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence

from pgkit._errors import GroupError, LayoutError
from pgkit._roles import DEFAULT_ORDER, DENSE_AXES, EXPERT_AXES, ROLES
from pgkit.layout import Layout

RanksByRole = Mapping[str, tuple[int, ...]]


def _plain(held: RanksByRole) -> RanksByRole:
    """Without the roles whose ranks change with Megatron features that layouts do not describe."""
    return {
        role: ranks
        for role, ranks in held.items()
        if role in ROLES
        and ROLES[role].stages == "all"
        and not role.startswith("intra_")
        and "gtp" not in role
    }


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
    if all(axis in plain for axis in (*DENSE_AXES, *EXPERT_AXES)):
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


def first_mismatch(layout: Layout, held: RanksByRole, rank: int) -> str | None:
    """The first role whose ranks are not what `layout` gives `rank`."""
    wrong = (role for role, ranks in _plain(held).items() if layout.group_of(role, rank) != ranks)
    return next(wrong, None)


def infer_layout(held: RanksByRole, rank: int, vpp: int | None) -> Layout:
    """The layout that gives `rank` these groups. An axis that none of them spans has size 1."""
    size = {role: len(ranks) for role, ranks in held.items()}
    tp = size.get("tp", 1)
    cp = size.get("cp") or (size["dp_cp"] // size["dp"] if {"dp", "dp_cp"} <= set(size) else 1)
    usual = DEFAULT_ORDER.split("-")
    for ranks in _possible_members(held, rank):
        for order in itertools.permutations(usual):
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
                )
            except LayoutError:
                continue
            if first_mismatch(layout, held, rank) is None:
                return layout
    raise GroupError(
        f"No layout could be worked out from the borrowed groups {dict(_plain(held))}. "
        "Pass it as ProcessGroupCollection(..., layout=Layout(..., ranks=[...]))."
    )


def _possible_members(held: RanksByRole, rank: int) -> Iterator[Sequence[int]]:
    if "intra_dist_opt" in held and "inter_dist_opt" not in held:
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
