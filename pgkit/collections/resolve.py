"""Find a group or a collection: the one given, the model's, the active one, or `mpu`'s."""

from collections.abc import Iterator
from typing import Any

import attrs
import torch
import torch.distributed as dist
from torch.distributed import ProcessGroup, is_initialized

from pgkit.collections import audit
from pgkit.collections.activation import Activation, active_collection, keep_on_collection
from pgkit.collections.borrowing import checked_group, is_optional, ranks_by_role
from pgkit.collections.collection import (
    ProcessGroupCollection,
    mpu_collection,
    open_collections,
    state_of,
)
from pgkit.collections.modules import ModuleGroups
from pgkit.errors import ConfigError, GroupError, MissingGroupError
from pgkit.layout.roles import check_role
from pgkit.protocols import Model, SeveralParts
from pgkit.upstream.megatron.parallel_state import NativeCollection
from pgkit.upstream.megatron.wrappers import chunks_of, is_model, unwrap

_BUILT_ON = "_pgkit_collection"
_WAYS = (
    "pass a collection as groups=, enter `with groups.activate():`, "
    "or call mpu.initialize_model_parallel()"
)


def get_pg_size(group: ProcessGroup | None = None) -> int:
    """The size of `group`. As in Megatron, 1 for `None` or without `torch.distributed`."""
    return 1 if group is None or not is_initialized() else group.size()


def get_pg_rank(group: ProcessGroup | None = None) -> int:
    """This rank's index in `group`. As in Megatron, 0 for `None` or without `torch.distributed`."""
    return 0 if group is None or not is_initialized() else group.rank()


def resolve_group(
    role: str, group: ProcessGroup | None = None, *, groups: ProcessGroupCollection | None = None
) -> Any:
    """The group of `role`: `group`, else from `groups`, the active collection, or global `mpu`.

    The result is `None` where this rank is no member, such as `embd` on a middle stage. It is never
    the world group by default.

    Raises:
        MissingGroupError: None of the four has the role.
    """
    check_role(role)
    if group is not None:
        return checked_group(role, group)
    for source in _sources(groups, f"resolve_group({role!r})"):
        roles = state_of(source).roles
        if role in roles and (roles[role] is not None or is_optional(role)):
            return roles[role]
    raise MissingGroupError(f"No {role} group was found. Pass the group itself, {_WAYS}.")


def resolve_collection(
    groups: ProcessGroupCollection | None,
    model: Model | None = None,
) -> ProcessGroupCollection:
    """`groups`, else the model's own, the active collection or `mpu`'s; open, and never `None`."""
    if found := find_collection(groups, model):
        return found
    raise MissingGroupError(
        f"No process groups (tp, pp, dp_cp and the rest) were found. To supply them, {_WAYS}."
    )


def collection_to_tell(
    groups: ProcessGroupCollection | None, model: Model | None
) -> ProcessGroupCollection:
    """As `resolve_collection`, but find the members despite a bad argument, to tell them of it."""
    try:
        return resolve_collection(groups, model)
    except (ConfigError, GroupError):
        if isinstance(model, SeveralParts):  # every rank of every part is refused by itself
            raise
        if model is not None and is_model(model):
            found = find_collection(None, chunks_of(model)[0])
        else:
            found = find_collection(groups) or _only_open_collection()
        if found:
            return found
        raise


def _only_open_collection() -> ProcessGroupCollection | None:
    return next(iter(open_collections)) if len(open_collections) == 1 else None


def activate_for(groups: ProcessGroupCollection, model: Model) -> Activation:
    """As `groups.activate()`, and `model` runs on `groups` even if it has its own collection."""
    own = _collection_of(unwrap(chunks_of(model)[0])) if is_model(model) else None
    return Activation(groups, state_of(groups), own)


def find_collection(
    groups: ProcessGroupCollection | None,
    model: Model | None = None,
) -> ProcessGroupCollection | None:
    """As `resolve_collection`, but `None` when there are no groups anywhere."""
    own = None if model is None else _collection_of_all(model)
    if own is None:
        return next(_sources(groups, "groups=None"), None)
    if groups is None or groups is own:
        state_of(own)
        return own
    given = _as_collection(groups)
    check_agrees(own, state_of(given).roles)
    return given


def check_agrees(own: ProcessGroupCollection, given: dict[str, Any]) -> None:
    """Refuse groups, by role, whose ranks are not those of a model's `own` collection."""
    held = ranks_by_role(state_of(own).roles)
    for role, ranks in ranks_by_role(given).items():
        if held.get(role, ranks) != ranks:
            raise GroupError(
                f"The {role} group given has ranks {ranks}, but the model was built on "
                f"{held[role]}. Pass the model's own groups, or none."
            )


def _sources(groups: ProcessGroupCollection | None, read: str) -> Iterator[ProcessGroupCollection]:
    if groups is not None:
        yield _as_collection(groups)
    if active := active_collection():
        state_of(active)
        yield active
    if of_mpu := mpu_collection():
        audit.note_fallback(read)
        yield of_mpu


def _as_collection(groups: object) -> ProcessGroupCollection:
    if isinstance(groups, ProcessGroupCollection):
        state_of(groups)
        return groups
    if isinstance(groups, ModuleGroups):
        choices = " or ".join(f'groups["{name}"]' for name in groups)
        raise GroupError(
            f"This call takes one collection, and was given a ModuleGroups. Pass {choices}, on "
            "the ranks where that is not None."
        )
    if not isinstance(groups, NativeCollection):
        raise GroupError(
            f"groups={groups!r} is not a collection. Pass ProcessGroupCollection.create(layout)."
        )
    # A model built without pg_collection= copies the globals into one of Megatron's collections.
    # Finding where they came from keeps the model with that collection's random streams.
    native = {role: g for role, g in vars(groups).items() if isinstance(g, dist.ProcessGroup)}
    for candidate in (active_collection(), mpu_collection(), *open_collections):
        held = state_of(candidate, closed_ok=True).roles if candidate else {}
        own = {role: group for role, group in native.items() if not role.endswith("_gloo")}
        if candidate and own and all(held.get(role) is group for role, group in own.items()):
            return candidate
    return ProcessGroupCollection.from_megatron(groups)


def _collection_of_all(model: Model) -> ProcessGroupCollection | None:
    first, *others = (_collection_of(unwrap(chunk)) for chunk in chunks_of(model))
    for other in others:
        if first and other and other is not first:
            held, theirs = (ranks_by_role(state_of(each).roles) for each in (first, other))
            if any(held.get(role, ranks) != ranks for role, ranks in theirs.items()):
                raise ConfigError(
                    f"The chunks are of two collections, {first!r} and {other!r}. Make this call "
                    "for each model by itself."
                )
    return first


def _collection_of(chunk: torch.nn.Module) -> ProcessGroupCollection | None:
    held = getattr(chunk, "pg_collection", None)
    if isinstance(held, ProcessGroupCollection):
        return held
    noted: _BuiltOn | None = vars(chunk).get(_BUILT_ON)
    if noted is None and held is not None:
        noted = vars(chunk)[_BUILT_ON] = _BuiltOn(_as_collection(held))
    return noted.groups if noted else None


def set_collection(chunk: torch.nn.Module, groups: ProcessGroupCollection) -> None:
    """Note the collection of a chunk, which then runs on it whichever one is active."""
    vars(unwrap(chunk))[_BUILT_ON] = _BuiltOn(groups)
    keep_on_collection(chunk, _collection_of(unwrap(chunk)) or groups)


@attrs.frozen
class _BuiltOn:
    """Holds a chunk's collection. A deep copy of the chunk shares it, and a pickle drops it."""

    groups: ProcessGroupCollection

    def __deepcopy__(self, memo: dict[int, object]) -> "_BuiltOn":
        return self

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return type(None), ()
