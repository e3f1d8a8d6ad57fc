"""Plan which communicators one rank needs."""

import attrs

from pgkit.collections.options import GroupOptions, Options
from pgkit.layout import Layout
from pgkit.layout.roles import FEATURE_ROLES, ROLES, Traffic, feature_roles, split_role, twin_of

_NO_OPTIONS, _USUAL = Options(), GroupOptions()
_GLOO: Traffic = "between steps"  # Megatron uses gloo groups at no other time
# As in Megatron, these take another role's options if they are given none.
_OPTIONS_FROM = {
    "dynamic_cp": "dp_cp",
    "dynamic_tp_cp": "tp_cp",
    "inter_expt_dist_opt": "inter_dist_opt",
}


@attrs.define
class Communicator:
    """One process group to create, and the roles that it serves."""

    ranks: tuple[int, ...]
    roles: list[str]
    traffic: Traffic | None
    options: GroupOptions


def plan_communicators(
    layout: Layout, rank: int, options: Options = _NO_OPTIONS, *, on_gloo: bool = False
) -> list[Communicator]:
    """The groups of `rank`, in an order in which all members can create them without deadlock.

    Whether two roles share a communicator depends only on their ranks, so all members agree.
    `on_gloo` says whether the collection's own backend is gloo.
    """
    planned: list[Communicator] = []
    serving: dict[str, Communicator] = {}

    def place(name: str, ranks: tuple[int, ...], traffic: Traffic, own: GroupOptions) -> None:
        """Give the role a planned communicator that it may share, or else a new one."""
        for other in planned:
            may_join = len(ranks) == 1 or _may_join(traffic, other.traffic)
            if may_join and other.ranks == ranks and other.options == own:
                break
        else:
            other = Communicator(ranks, [], traffic, own)
            planned.append(other)
        other.roles.append(name)
        serving[name] = other

    for name in (*ROLES, *feature_roles(layout)):
        role = name if name in ROLES else split_role(name)[0]
        own = options.by_role.get(role)
        if (twin := twin_of(name, layout)) and own in (None, serving[twin].options):
            serving[name] = serving[twin]
            serving[name].roles.append(name)
        elif ranks := layout.group_of(name, rank):
            if own is None and role in _OPTIONS_FROM:
                own = _without_sharp(options.by_role.get(_OPTIONS_FROM[role], _USUAL))
            traffic = ROLES[role].traffic if role in ROLES else FEATURE_ROLES[role]
            place(name, ranks, traffic, own or _USUAL)
    planned += _plan_seconds(options, serving, on_gloo)
    # NCCL gives SHARP to the first communicator that asks.
    return sorted(planned, key=lambda communicator: not communicator.options.sharp)


def _plan_seconds(
    options: Options, serving: dict[str, Communicator], on_gloo: bool
) -> list[Communicator]:
    """The second communicators that options ask for: for all-gathers, and on gloo."""
    asked, planned = dict(options.seconds), list[Communicator]()
    for role in ("dp_cp", "expt_dp"):
        if f"{role}_gloo" in asked and serving[f"intra_{role}"].ranks == serving[role].ranks:
            asked.setdefault(f"intra_{role}_gloo", role)
    for name, role in sorted(asked.items()):
        first = serving[role]
        if name.endswith("_ag"):
            planned.append(Communicator(first.ranks, [name], None, _without_sharp(first.options)))
            continue
        wanted = GroupOptions("gloo", first.options.timeout)
        on_gloo_already = first.options.backend == "gloo" or (on_gloo and not first.options.backend)
        needed = (first.ranks, wanted, _GLOO)
        alike = (each for each in planned if (each.ranks, each.options, each.traffic) == needed)
        shared = first if on_gloo_already else next(alike, None)
        if shared:
            shared.roles.append(name)
        else:
            planned.append(Communicator(first.ranks, [name], _GLOO, wanted))
    return planned


def _without_sharp(options: GroupOptions) -> GroupOptions:
    return attrs.evolve(options, sharp=False)


def _may_join(traffic: Traffic, host: Traffic | None) -> bool:
    return traffic == host or (traffic == "between steps" and host != "pipeline")
