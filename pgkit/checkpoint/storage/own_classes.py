"""pgkit's own classes in stored objects: where each one is today, and which fields it has gained.

They only hold data, so a load builds them without `allow=`. When a class moves, keep a row for
each path that a release gave it. When it gains a field, give the value that older objects get.
"""

import gc
import pkgutil
from collections.abc import Callable, Iterator, Mapping
from types import FunctionType, ModuleType
from typing import Any

from pgkit.checkpoint.storage.errors import CheckpointError
from pgkit.layout import Layout

_CONVERTED = "pgkit.upstream.megatron.converted"
_CONVERTED_IN_0_2 = "pgkit._core.compat.megatron.converted"
_CONFIGS = ("Origin", "ConvertedConfig", "ConvertedLatentConfig", "ConfigWithAbsentBiases")

# From the path under which a release stored a class, to its path today.
MOVED_CLASSES = {
    "pgkit.layout._layout.Layout": "pgkit.layout._layout.Layout",
    "pgkit.layout._layout.Coords": "pgkit.layout._layout.Coords",
    "pgkit.mcore.audit.GlobalRead": "pgkit.collections.audit.GlobalRead",
    "pgkit.mcore.padding.PaddedVocab": "pgkit.upstream.megatron.padding.PaddedVocab",
    "pgkit.training._step.StepResult": "pgkit.training.step.StepResult",
    "pgkit.training._values.TokenValues": "pgkit.training.values.TokenValues",
    "pgkit.training.metrics.Maximum": "pgkit.training.metrics.Maximum",
    "pgkit.training.metrics.Minimum": "pgkit.training.metrics.Minimum",
    "pgkit.checkpoint._load.LoadResult": "pgkit.checkpoint.load.LoadResult",
    "pgkit.witness._audit.Audit": "pgkit.witness.audit.Audit",
    "pgkit.witness._audit.StageAudit": "pgkit.witness.audit.StageAudit",
    "pgkit.recovery._run.Recovery": "pgkit.recovery.run.Recovery",
    "pgkit.reshard._paper.RankCost": "pgkit.reshard.estimate.RankCost",
    "pgkit.reshard._paper.ReshardPlan": "pgkit.reshard.estimate.ReshardPlan",
    "pgkit._core.additions.Additions": f"{__name__}.Dropped",
    "pgkit._core.additions.LongRope": f"{__name__}.Dropped",
    **{f"{_CONVERTED_IN_0_2}.{name}": f"{_CONVERTED}.{name}" for name in _CONFIGS},
}
# By a class's path today: the fields that it has gained, and what older objects get for them.
_ADDED_FIELDS: dict[str, dict[str, Callable[[], object]]] = {
    "pgkit.training.step.StepResult": {"metrics": dict},
}


class Dropped:
    """Reads an object that only repeated what its holder's other fields say.

    The holder has no field for it today, and so drops it.
    """


def own_classes_in(data: bytes) -> dict[str, Any]:
    """The classes that a `torch.save` archive names, by the path that it has for each."""
    if b"cpgkit." not in data:  # pickle's GLOBAL instruction
        return {}
    paths = MOVED_CLASSES | {today: today for today in MOVED_CLASSES.values()}
    return {
        stored: pkgutil.resolve_name(today)
        for stored, today in paths.items()
        if "c{}\n{}\n".format(*stored.rsplit(".", 1)).encode() in data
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
    today = {MOVED_CLASSES.get(path, path): kind for path, kind in classes.items()}
    added = {kind: _ADDED_FIELDS[path] for path, kind in today.items() if path in _ADDED_FIELDS}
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
