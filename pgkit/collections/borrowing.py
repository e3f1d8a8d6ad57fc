"""Check groups that a user made, and fill in the roles that follow from them."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import ProcessGroup

from pgkit.collections.backends import current_gpu, device_of
from pgkit.collections.inference import check_consistent, first_mismatch, instance_counts
from pgkit.errors import ConfigError, GroupError
from pgkit.layout import Layout
from pgkit.layout.roles import OFF_ROLES, ROLES, TWINS, check_role
from pgkit.upstream.megatron.parallel_state import off_value
from pgkit.upstream.torch import internals


def is_optional(role: str) -> bool:
    """Whether `None` is a valid value for this role, as for `embd` on a middle stage."""
    return role in OFF_ROLES or ROLES[role].stages != "all" or not ROLES[role].axes


def checked_group(role: str, group: object) -> ProcessGroup | None:
    """`group` if it is live and holds this rank; `None` where the role allows a non-member."""
    if isinstance(group, int) and group == dist.GroupMember.NON_GROUP_MEMBER:
        if is_optional(role):
            return None
        raise GroupError(
            f"Rank {dist.get_rank()} is not a member of the group given for {role}: it is torch's "
            "non-member value, -100. Pass the group that holds this rank."
        )
    if not isinstance(group, ProcessGroup):
        raise GroupError(f"{role}={group!r} is not a process group. Pass a ProcessGroup.")
    if not internals.is_alive(group):
        raise GroupError(f"The group given for {role} has been destroyed. Pass a live one.")
    return group


def groups_by_name(roles: Mapping[str, object]) -> dict[str, object]:
    """Flatten `roles`: each of a role's several groups gets its own name, such as 'hcp[0]'."""
    named: dict[str, object] = {}
    for role, held in roles.items():
        if isinstance(held, list | dict):
            items = held.items() if isinstance(held, dict) else enumerate(held)
            named |= {f"{role}[{key}]": group for key, group in items}
        else:
            named[role] = held
    return named


def ranks_by_role(roles: Mapping[str, object]) -> dict[str, tuple[int, ...]]:
    return {
        role: tuple(dist.get_process_group_ranks(group))
        for role, group in groups_by_name(roles).items()
        if isinstance(group, ProcessGroup)
    }


def checked_roles(given: Mapping[str, object], layout: Layout | None) -> dict[str, Any]:
    roles = {}
    for role, group in given.items():
        check_role(role)
        many = role in OFF_ROLES and isinstance(group, list | dict)
        roles[role] = group if group is None or many else checked_group(role, group)
    held = ranks_by_role(roles)
    check_consistent(held)
    if layout and (wrong := first_mismatch(layout, held, dist.get_rank())):
        raise GroupError(
            f"{wrong} has ranks {held[wrong]}, but {layout!r} gives this rank "
            f"{layout.group_of(wrong, dist.get_rank())}. Change the group or the layout."
        )
    counts = instance_counts(held, layout)
    if len(set(counts.values())) > 1:
        raise GroupError(
            f"The numbers of optimizer instances disagree: {counts}. Pass the groups of one layout."
        )
    return roles


def with_defaults(
    roles: Mapping[str, object], layout: Layout | None, *, created: bool
) -> dict[str, object]:
    """Add the roles that follow from others, and Megatron's values for features that are off."""
    off = {role: off_value(role) for role in (*OFF_ROLES, "gtp_remat", "expt_gtp_remat")}
    twins = {
        twin: roles[role]
        for twin, (role, _) in TWINS.items()
        if role in roles and roles.get(twin) is None
    }
    held = {} if created else ranks_by_role(roles)
    if max(instance_counts(held, layout).values(), default=1) > 1:
        for role in ("intra_dp_cp", "intra_expt_dp", "inter_dist_opt"):
            off.pop(role, None)
            twins.pop(role, None)
    return {**off, **roles, **twins}


def device_for(groups: Iterable[ProcessGroup]) -> torch.device:
    """A GPU if any of `groups` serves one. A single role may have been put on gloo."""
    return max(map(device_of, groups), key=lambda device: device.type != "cpu")


def checked_device(
    device: torch.device | str | int | None, group: ProcessGroup | None
) -> torch.device:
    if device is None:
        return device_of(group)
    try:
        kind = "cuda" if isinstance(device, int) else torch.device(device).type
    except (RuntimeError, TypeError):
        kind = None
    if kind == "cpu":
        return torch.device("cpu")
    if kind != "cuda" or not torch.cuda.is_available():
        raise ConfigError(f"device={device!r} is not available. Give 'cpu', or a GPU that exists.")
    if torch.device(device).index is not None:
        torch.cuda.set_device(device)  # Megatron allocates on the current one
    return current_gpu(group)
