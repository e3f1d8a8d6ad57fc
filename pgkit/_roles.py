"""Every role that Megatron has, one row each."""

from typing import Literal

import attrs

from pgkit._errors import LayoutError, did_you_mean

Traffic = Literal["pipeline", "tensor", "context", "expert", "gradient", "between steps"]


@attrs.frozen
class Role:
    """The ranks that differ only along `axes`.

    `traffic` says what may be in flight at the same time: two kinds never share a communicator,
    except that blocking calls between steps may use any but the pipeline's.
    """

    axes: tuple[str, ...]
    traffic: Traffic
    stages: Literal["all", "ends", "first"] = "all"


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
    "tp_dp": Role(("tp", "dp"), "tensor"),
    "tp_dp_cp": Role(("tp", "cp", "dp"), "tensor"),
    "intra_dp_cp": Role(("cp", "dp"), "gradient"),
    "intra_expt_dp": Role(("expt_dp",), "gradient"),
    "mp": Role(("tp", "pp"), "between steps"),
    "tp_ep_pp": Role(("expt_tp", "ep", "pp"), "between steps"),
    "intra_dist_opt": Role(DENSE_AXES, "between steps"),
    "embd": Role(("pp",), "between steps", stages="ends"),
    "pos_embd": Role(("pp",), "between steps", stages="first"),
    # Newer Megatron has a weight-sharding axis, "gtp_remat". In a layout its size is 1.
    "gtp_remat": Role((), "gradient"),
    "expt_gtp_remat": Role((), "gradient"),
    "dp_gtp_remat": Role(("dp",), "gradient"),
    "dp_cp_gtp_remat": Role(("cp", "dp"), "gradient"),
    "expt_dp_gtp_remat": Role(("expt_dp",), "gradient"),
    "tp_ep_pp_with_egtp_remat": Role(("expt_tp", "ep", "pp"), "between steps"),
}

# Roles that equal another unless a Megatron feature that layouts do not describe is on.
TWINS = {
    "intra_dp_cp": "dp_cp",
    "intra_expt_dp": "expt_dp",
    "dp_gtp_remat": "dp",
    "dp_cp_gtp_remat": "dp_cp",
    "expt_dp_gtp_remat": "expt_dp",
    "tp_ep_pp_with_egtp_remat": "tp_ep_pp",
}

# Roles of those features. A layout has no groups for them; a borrowed collection may.
OFF_ROLES = (
    "hcp",
    "dynamic_cp",
    "dynamic_tp_cp",
    "inter_dist_opt",
    "inter_expt_dist_opt",
    "dp_cp_ag",
    "expt_dp_ag",
    "intra_dp_cp_gloo",
    "intra_expt_dp_gloo",
)

ALL_ROLES = (*ROLES, *OFF_ROLES)


def check_role(role: object) -> None:
    if role not in ALL_ROLES:
        raise LayoutError(
            f"{role!r} is not a role.{did_you_mean(role, ALL_ROLES)} "
            f"The roles are {', '.join(ALL_ROLES)}."
        )
