"""Plan which communicators one rank needs."""

import attrs

from pgkit._roles import ROLES, TWINS, Traffic
from pgkit.layout import Layout


@attrs.frozen
class Communicator:
    """One process group to create, and the roles that it serves."""

    ranks: tuple[int, ...]
    roles: tuple[str, ...]


def plan_communicators(layout: Layout, rank: int) -> tuple[Communicator, ...]:
    """The groups of `rank`, in an order in which all members can create them without deadlock.

    Every member of a group reaches the same verdict, because it depends only on the group's ranks.
    """
    planned: list[tuple[tuple[int, ...], Traffic, list[str]]] = []
    for name, role in ROLES.items():
        if name in TWINS:
            next(roles for _, _, roles in planned if TWINS[name] in roles).append(name)
        elif ranks := layout.group_of(name, rank):
            for other_ranks, traffic, roles in planned:
                if other_ranks == ranks and (len(ranks) == 1 or _may_join(role.traffic, traffic)):
                    roles.append(name)
                    break
            else:
                planned.append((ranks, role.traffic, [name]))
    return tuple(Communicator(ranks, tuple(roles)) for ranks, _, roles in planned)


def _may_join(traffic: Traffic, host: Traffic) -> bool:
    return traffic == host or (traffic == "between steps" and host != "pipeline")
