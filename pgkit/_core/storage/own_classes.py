"""pgkit's own classes in stored objects: where each one is today, and which fields it has gained.

They only hold data, so a load builds them without `allow=`. When a class moves, add a row for its
new path, and keep the old one. When it gains a field, give the value that older objects get.
"""

import gc
import pkgutil
from collections.abc import Callable, Iterator, Mapping
from types import FunctionType, ModuleType
from typing import Any, NamedTuple

from pgkit._core.storage.errors import CheckpointError
from pgkit.layout import Layout


class OwnClass(NamedTuple):
    """`found_at` is imported only if a stored object names the class."""

    found_at: str
    added_fields: Mapping[str, Callable[[], object]] = {}


_CONVERTED = "pgkit._core.compat.megatron.converted"

# By the path that a pickle names.
OWN_CLASSES = {
    "pgkit.layout._layout.Layout": OwnClass("pgkit.Layout"),
    "pgkit.layout._layout.Coords": OwnClass("pgkit.Coords"),
    "pgkit.mcore.audit.GlobalRead": OwnClass("pgkit.GlobalRead"),
    "pgkit.training._step.StepResult": OwnClass("pgkit.training.StepResult", {"metrics": dict}),
    "pgkit.training._values.TokenValues": OwnClass("pgkit.training.TokenValues"),
    "pgkit.checkpoint._load.LoadResult": OwnClass("pgkit.checkpoint.LoadResult"),
    "pgkit.witness._audit.Audit": OwnClass("pgkit.witness.Audit"),
    "pgkit.witness._audit.StageAudit": OwnClass("pgkit.witness.StageAudit"),
    "pgkit.recovery._run.Recovery": OwnClass("pgkit.recovery.Recovery"),
    "pgkit.reshard._paper.RankCost": OwnClass("pgkit.reshard.RankCost"),
    "pgkit.reshard._paper.ReshardPlan": OwnClass("pgkit.reshard.ReshardPlan"),
    "pgkit.mcore.padding.PaddedVocab": OwnClass("pgkit._core.compat.megatron.padding.PaddedVocab"),
    "pgkit._core.additions.Additions": OwnClass("pgkit._core.additions.Additions"),
    f"{_CONVERTED}.Origin": OwnClass(f"{_CONVERTED}.Origin"),
    f"{_CONVERTED}.ConvertedConfig": OwnClass(f"{_CONVERTED}.ConvertedConfig"),
    f"{_CONVERTED}.ConvertedLatentConfig": OwnClass(f"{_CONVERTED}.ConvertedLatentConfig"),
    f"{_CONVERTED}.ConfigWithAbsentBiases": OwnClass(f"{_CONVERTED}.ConfigWithAbsentBiases"),
}


def own_classes_in(data: bytes) -> dict[str, Any]:
    """The classes that a `torch.save` archive names, by the path that it has for each."""
    if b"cpgkit." not in data:  # pickle's GLOBAL instruction
        return {}
    return {
        path: pkgutil.resolve_name(row.found_at)
        for path, row in OWN_CLASSES.items()
        if "c{}\n{}\n".format(*path.rsplit(".", 1)).encode() in data
    }


def safe_globals_for(classes: Mapping[str, Any], *, allows_getattr: bool) -> list[Any]:
    """What torch's unpickler needs. A `Layout` is pickled as `getattr(Layout, "from_dict")`."""
    found: list[Any] = [(kind, path) for path, kind in classes.items()]
    if Layout in classes.values():
        found.append(Layout.from_dict)
        if not allows_getattr:
            found.append((_layout_maker, "builtins.getattr"))
    return found


def add_new_fields(value: object, classes: Mapping[str, Any]) -> None:
    """Complete the objects, anywhere inside `value`, that an earlier release stored."""
    added = {
        kind: fields for path, kind in classes.items() if (fields := OWN_CLASSES[path].added_fields)
    }
    for each in _reachable(value) if added else ():
        for name, default in added.get(type(each), {}).items():
            if not hasattr(each, name):
                object.__setattr__(each, name, default())


def _layout_maker(owner: object, name: str) -> object:
    if owner is not Layout or name != "from_dict":
        raise CheckpointError(
            f"A stored object looks up {name!r} with getattr, which is not on the allow-list, as "
            "it could run code. If you trust the checkpoint, pass allow=[getattr]."
        )
    return Layout.from_dict


def _reachable(value: object) -> Iterator[object]:
    waiting, seen = [value], set()
    while waiting:
        each = waiting.pop()
        if id(each) not in seen and not isinstance(each, type | ModuleType | FunctionType):
            seen.add(id(each))
            yield each
            waiting += gc.get_referents(each)
