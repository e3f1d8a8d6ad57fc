"""From the group arguments of a checkpoint function to one collection."""

from collections.abc import Mapping
from typing import Any

import attrs
from torch.distributed import ProcessGroup

from pgkit._core.compat.megatron.wrappers import chunks_of, is_model, unwrap
from pgkit._core.groups.borrowing import checked_group, ranks_by_role
from pgkit._core.groups.collection import mpu_collection, open_collections
from pgkit._core.groups.resolve import check_agrees, find_collection, resolve_collection
from pgkit.collections import ProcessGroupCollection, resolve_group

_ROLES = ("tp", "pp", "dp_cp")


@attrs.frozen
class Members:
    """The ranks that save or load together. A `temporary` collection was made for one call."""

    groups: ProcessGroupCollection
    temporary: bool = False

    @property
    def draws_from_process(self) -> bool:
        """Whether the script, which may never activate these groups, uses the global generators."""
        return not self.groups.rng.seeded and (self.temporary or self.groups is mpu_collection())

    def release(self) -> None:
        if self.temporary:
            self.groups.close()


def resolve_members(
    model: Any, groups: ProcessGroupCollection | None, *explicit: ProcessGroup | None
) -> Members:
    """`explicit` is the tp, pp and dp_cp group. A collection that holds them brings its streams."""
    # Given a collection, a rank can tell the others that its model is not one, so that waits.
    unusable = groups is not None and not is_model(model)
    module = None if unusable or model is None or isinstance(model, Mapping) else model
    pairs = zip(_ROLES, explicit, strict=True)
    given = {role: checked_group(role, group) for role, group in pairs if group is not None}
    found = find_collection(groups, module) if given else resolve_collection(groups, module)
    if found and module is not None and _has_own_groups(module):
        check_agrees(found, given)
        return Members(found)
    roles = {role: resolve_group(role, given.get(role), groups=found) for role in _ROLES}
    if found and ranks_by_role(roles).items() <= ranks_by_role(vars(found)).items():
        return Members(found)
    for held in open_collections:
        if held._state.owner and all(vars(held).get(role) is roles[role] for role in _ROLES):
            return Members(held)
    return Members(ProcessGroupCollection(**roles), temporary=True)


def _has_own_groups(model: Any) -> bool:
    return getattr(unwrap(chunks_of(model)[0]), "pg_collection", None) is not None
