"""From the group arguments of a checkpoint function to one collection."""

from collections.abc import Mapping
from typing import Any

import attrs
from torch.distributed import ProcessGroup

from pgkit.checkpoint.storage.errors import CheckpointError
from pgkit.collections import ProcessGroupCollection, resolve_group
from pgkit.collections.borrowing import checked_group, ranks_by_role
from pgkit.collections.collection import members_of, mpu_collection, open_collections, state_of
from pgkit.collections.collective import Collective
from pgkit.collections.resolve import check_agrees, find_collection, resolve_collection
from pgkit.errors import PgkitError
from pgkit.layout import Layout
from pgkit.models.parts import Parts
from pgkit.protocols import Model
from pgkit.upstream.megatron.wrappers import chunks_of, is_model, unwrap

_ROLES = ("tp", "pp", "dp_cp")


@attrs.frozen
class CallGroups:
    """The collection that one call uses. A `temporary` one was made for that call."""

    groups: ProcessGroupCollection
    temporary: bool = False

    @property
    def layout(self) -> Layout:
        """That of all members."""
        return self.groups.layout

    @property
    def draws_from_process(self) -> bool:
        """Whether the script, which may never activate these groups, uses the global generators."""
        return not self.groups.rng.seeded and (self.temporary or self.groups is mpu_collection())

    def collective(self, channel: str = "reports") -> Collective:
        return Collective(members_of(self.groups), CheckpointError, PgkitError, channel)

    def close(self) -> None:
        if self.temporary:
            self.groups.close()


@attrs.frozen
class PartsCall(CallGroups):
    """A call by the ranks of all parts of `model`. `groups` is that of this rank's first part."""

    model: Parts = attrs.field(kw_only=True)

    @property
    def layout(self) -> Layout:
        return Layout(ranks=self.model.members.ranks)

    def collective(self, channel: str = "reports") -> Collective:
        return Collective(self.model.members, CheckpointError, PgkitError, channel)


def resolve_call_groups(
    model: Any, groups: ProcessGroupCollection | None, *explicit: ProcessGroup | None
) -> CallGroups:
    """`explicit` is the tp, pp and dp_cp group. A collection that holds them brings its streams."""
    if isinstance(model, Parts):
        for given_group in (groups, *explicit):
            model.require_own_groups(given_group)
        return PartsCall(model.own[0].collection, model=model)
    # Given a collection, a rank can tell the others that its model is not one, so that waits.
    unusable = groups is not None and not is_model(model)
    module = None if unusable or model is None or isinstance(model, Mapping) else model
    pairs = zip(_ROLES, explicit, strict=True)
    given = {role: checked_group(role, group) for role, group in pairs if group is not None}
    found = find_collection(groups, module) if given else resolve_collection(groups, module)
    if found and module is not None and _has_own_groups(module):
        check_agrees(found, given)
        return CallGroups(found)
    roles = {role: resolve_group(role, given.get(role), groups=found) for role in _ROLES}
    if found and ranks_by_role(roles).items() <= ranks_by_role(vars(found)).items():
        return CallGroups(found)
    for held in open_collections:
        if state_of(held).owner and all(vars(held).get(role) is roles[role] for role in _ROLES):
            return CallGroups(held)
    return CallGroups(ProcessGroupCollection(**roles), temporary=True)


def _has_own_groups(model: Model) -> bool:
    return getattr(unwrap(chunks_of(model)[0]), "pg_collection", None) is not None
