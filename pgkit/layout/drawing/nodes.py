"""How a layout's groups fall on nodes, when each node holds consecutive ranks."""

from typing import TYPE_CHECKING

import attrs

from pgkit.layout.roles import ROLES, feature_roles, twin_of

if TYPE_CHECKING:
    from pgkit.layout import Layout

USUAL_GPUS_PER_NODE = 8
TENSOR_ROLES = ("tp", "expt_tp")


@attrs.frozen
class Spread:
    """A role's groups over the nodes: `nodes` is the most that one group touches."""

    size: int
    groups: int
    nodes: int
    crossing: int


def spread_of(layout: "Layout", role: str, gpus_per_node: int) -> Spread:
    groups = layout.groups(role)
    touched = [len({rank // gpus_per_node for rank in group}) for group in groups]
    return Spread(len(groups[0]), len(groups), max(touched), len(groups) - touched.count(1))


def node_count(layout: "Layout", gpus_per_node: int) -> int:
    return len({rank // gpus_per_node for rank in layout.ranks})


def crossing_warnings(layout: "Layout", gpus_per_node: int) -> list[str]:
    """A sentence for TP and one for expert TP, if their groups leave a node."""
    warnings = []
    for role in TENSOR_ROLES:
        spread = spread_of(layout, role, gpus_per_node)
        if not spread.crossing:
            continue
        if gpus_per_node % spread.size:
            fix = f"Choose a size for {role} that divides {gpus_per_node}."
        else:
            fix = "Put tp first in the order, on neighbouring ranks."
        warnings.append(
            f"{role} crosses nodes in {spread.crossing:,} of {spread.groups:,} groups, so every "
            f"layer waits for the network. {fix}"
        )
    return warnings


def distinct_roles(layout: "Layout") -> list[str]:
    """Each of `layout`'s roles that is not a copy of another."""
    unused = [role for role in ROLES if not ROLES[role].axes and getattr(layout, role) == 1]
    roles = (*ROLES, *feature_roles(layout))
    return [role for role in roles if role not in unused and not twin_of(role, layout)]


def drawn_roles(layout: "Layout") -> list[str]:
    """The main axes, and the groups into which optimizer instances and `hcp` cut them."""
    instances = ["intra_dp_cp", "inter_dist_opt"] * (layout.optimizer_instances > 1)
    levels = [role for role in feature_roles(layout) if role.startswith("hcp")]
    return [*main_roles(layout), *instances, *levels]


def main_roles(layout: "Layout") -> list[str]:
    """The axes that tell something about `layout`."""
    roles = ["tp", "cp", "dp", "pp"]
    if layout.ep > 1 or layout.expt_tp != layout.tp:
        roles += ["ep", "expt_dp"] if layout.expt_tp == layout.tp else ["expt_tp", "ep", "expt_dp"]
    roles += ["gtp_remat", "expt_gtp_remat"]
    return [role for role in roles if getattr(layout, role) > 1] or ["dp"]


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
