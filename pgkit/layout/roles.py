"""Every role that Megatron has, one row each."""

import re
from typing import TYPE_CHECKING, Literal

import attrs

from pgkit.errors import LayoutError, did_you_mean

if TYPE_CHECKING:
    from pgkit.layout import Layout

Traffic = Literal["pipeline", "tensor", "context", "expert", "gradient", "between steps"]


@attrs.frozen
class Role:
    """The ranks that differ only along `axes`, and along `remat` if weights are sharded.

    Roles with different `traffic` may communicate at the same time, so they do not share a
    communicator. The exception is groups that are used only between steps, such as `mp`, which
    reuse another role's communicator. The pipeline's is never shared.
    """

    axes: tuple[str, ...]
    traffic: Traffic
    stages: Literal["all", "ends", "first"] = "all"
    remat: Literal["gtp_remat", "expt_gtp_remat", None] = None


DEFAULT_ORDER = "tp-cp-ep-dp-pp"
DENSE_AXES = ("tp", "cp", "dp", "pp")
EXPERT_AXES = ("expt_tp", "ep", "expt_dp", "pp")

# Groups are created in this order, and a role may share only with a role above it.
ROLES = {
    "tp": Role(("tp",), "tensor"),
    "pp": Role(("pp",), "pipeline"),
    "cp": Role(("cp",), "context"),
    "dp_cp": Role(("cp", "dp"), "gradient"),
    "dp": Role(("dp",), "gradient"),
    "ep": Role(("ep",), "expert"),
    "expt_tp": Role(("expt_tp",), "tensor"),
    "expt_dp": Role(("expt_dp",), "gradient"),
    "tp_ep": Role(("expt_tp", "ep"), "expert"),
    "tp_cp": Role(("tp", "cp"), "tensor"),
    "tp_dp": Role(("tp", "dp"), "tensor", remat="gtp_remat"),
    "tp_dp_cp": Role(("tp", "cp", "dp"), "tensor", remat="gtp_remat"),
    "intra_dp_cp": Role(("cp", "dp"), "gradient"),
    "intra_expt_dp": Role(("expt_dp",), "gradient"),
    "mp": Role(("tp", "pp"), "between steps", remat="gtp_remat"),
    "tp_ep_pp": Role(("expt_tp", "ep", "pp"), "between steps"),
    "intra_dist_opt": Role(DENSE_AXES, "between steps", remat="gtp_remat"),
    "embd": Role(("pp",), "between steps", stages="ends"),
    "pos_embd": Role(("pp",), "between steps", stages="first"),
    "gtp_remat": Role((), "tensor", remat="gtp_remat"),
    "expt_gtp_remat": Role((), "expert", remat="expt_gtp_remat"),
    "dp_gtp_remat": Role(("dp",), "gradient", remat="gtp_remat"),
    "dp_cp_gtp_remat": Role(("cp", "dp"), "gradient", remat="gtp_remat"),
    "expt_dp_gtp_remat": Role(("expt_dp",), "gradient", remat="expt_gtp_remat"),
    "tp_ep_pp_with_egtp_remat": Role(
        ("expt_tp", "ep", "pp"), "between steps", remat="expt_gtp_remat"
    ),
}

# role: (the role that it equals, the size of the layout that must be 1 for that)
TWINS = {
    "intra_dp_cp": ("dp_cp", "optimizer_instances"),
    "intra_expt_dp": ("expt_dp", "expt_optimizer_instances"),
    "dp_gtp_remat": ("dp", "gtp_remat"),
    "dp_cp_gtp_remat": ("dp_cp", "gtp_remat"),
    "expt_dp_gtp_remat": ("expt_dp", "expt_gtp_remat"),
    "tp_ep_pp_with_egtp_remat": ("tp_ep_pp", "expt_gtp_remat"),
}

# Roles that only some layouts have. The first three give a rank several groups.
FEATURE_ROLES: dict[str, Traffic] = {
    "hcp": "context",
    "dynamic_cp": "context",
    "dynamic_tp_cp": "tensor",
    "inter_dist_opt": "gradient",
    "inter_expt_dist_opt": "gradient",
}

# Second communicators for the ranks of another role, which an option of that role asks for.
SECOND_ROLES = (
    "dp_cp_ag",
    "expt_dp_ag",
    "intra_dp_cp_gloo",
    "intra_expt_dp_gloo",
    "dp_gloo",
    "dp_cp_gloo",
    "expt_dp_gloo",
)

OFF_ROLES = (*FEATURE_ROLES, *SECOND_ROLES)
ALL_ROLES = (*ROLES, *OFF_ROLES)


def check_role(role: object) -> None:
    if role not in ALL_ROLES:
        raise LayoutError(
            f"{role!r} is not a role.{did_you_mean(role, ALL_ROLES)} "
            f"The roles are {', '.join(ALL_ROLES)}."
        )


def split_role(name: str) -> tuple[str, int | None]:
    """'hcp[1]' as 'hcp' and 1."""
    found = isinstance(name, str) and re.fullmatch(r"(\w+)\[([0-9]{1,9})\]", name)
    return (found[1], int(found[2])) if found else (name, None)


def dynamic_cp_sizes(replicas: int) -> list[int]:
    """The sizes that the groups of dynamic context parallelism can have."""
    powers = (2**n for n in range(replicas.bit_length()))
    return sorted({replicas, *(size for size in powers if replicas % size == 0)})


def feature_roles(layout: "Layout") -> list[str]:
    """The `FEATURE_ROLES` that `layout` has, with a name such as 'hcp[0]' for each group."""
    names = [f"hcp[{level}]" for level in range(len(layout.hcp or ()))]
    if layout.dynamic_cp:
        sizes = [n for n in dynamic_cp_sizes(layout.dp * layout.cp) if n >= layout.min_dynamic_cp]
        names += [f"dynamic_cp[{size}]" for size in sizes]
        names += [f"dynamic_tp_cp[{size}]" for size in sizes if layout.tp > 1]
    if layout.optimizer_instances > 1:
        names.append("inter_dist_opt")
    if layout.expt_optimizer_instances > 1:
        names.append("inter_expt_dist_opt")
    return names


def twin_of(role: str, layout: "Layout") -> str | None:
    """The role whose group object Megatron also uses for `role`, if there is one."""
    if role in TWINS:
        other, size = TWINS[role]
        return other if getattr(layout, size) == 1 else None
    if role == "inter_expt_dist_opt":
        same = layout.optimizer_instances == layout.expt_optimizer_instances
        return "inter_dist_opt" if same else None
    whole = role.startswith("dynamic_cp") and split_role(role)[1] == layout.dp * layout.cp
    return "dp_cp" if whole else None
