"""The `metadata` argument of Megatron's `sharded_state_dict`."""

import io
import pickle
from collections import Counter, OrderedDict, deque
from collections.abc import Mapping, MutableSequence
from typing import Any

import torch
from torch.distributed import ProcessGroup

from pgkit.collections import ProcessGroupCollection, resolve_group
from pgkit.errors import ConfigError
from pgkit.upstream.megatron.parallel_state import NativeCollection

MAX_DEPTH = 100
_GROUPS = (ProcessGroup, NativeCollection)
_ATOMS = (type(None), bool, int, float, complex, str, bytes, torch.Tensor)


def build_sharded_state_dict_metadata(
    *, groups: ProcessGroupCollection | None = None, dp_cp_group: ProcessGroup | None = None
) -> dict[str, Any]:
    """What to pass as `model.sharded_state_dict(metadata=...)`.

    It holds `dp_cp_group`, and on purpose neither `tp_group` nor `pp_group`. Those come from each
    module: the TP group differs from module to module, since experts have their own, so one value
    for the whole model would put some tensors in the wrong place.

    Args:
        groups: The collection to take the group from.
        dp_cp_group: The group itself.
    """
    return metadata_with(resolve_group("dp_cp", dp_cp_group, groups=groups), {})


def metadata_with(dp_cp_group: ProcessGroup, given: Mapping[str, object]) -> dict[str, object]:
    defaults = {"singleton_local_shards": False, "chained_optim_avoid_prefix": True}
    return {**defaults, **given, "dp_cp_group": dp_cp_group}


def clean_metadata_for_serialization(metadata: object) -> Any:
    """A copy of `metadata` that pickles, without any process group or collection.

    They are dropped from mappings, lists, tuples and sets, at any depth and under any key. A field
    of a named tuple or of another object becomes `None`. Tensors are shared, not copied.

    Raises:
        ConfigError: A container holds itself, they nest over 100 deep, or a value does not pickle.
    """
    return cleaned(metadata, "metadata")


def cleaned(value: object, name: str) -> Any:
    # Each entry keeps its original alive, so that no other object can take its id.
    done: dict[int, tuple[object, object]] = {}
    entered: set[int] = set()

    def clean(value: object, path: str) -> object:
        if isinstance(value, _GROUPS):
            return None
        if type(value) in _ATOMS:
            return value
        if id(value) in entered:
            raise ConfigError(f"{path[:200]} holds itself. Break the cycle.")
        if len(entered) >= MAX_DEPTH:
            raise ConfigError(f"{path[:60]}... is nested over {MAX_DEPTH} deep. Flatten it.")
        if id(value) not in done:
            entered.add(id(value))
            done[id(value)] = value, rebuild(value, path)
            entered.remove(id(value))
        return done[id(value)][1]

    def rebuild(value: Any, path: str) -> Any:
        if isinstance(value, Mapping):
            entries = {
                clean(key, f"a key of {path}"): clean(item, f"{path}[{key!r}]")
                for key, item in value.items()
                if not isinstance(key, _GROUPS) and not isinstance(item, _GROUPS)
            }
            kind: object = type(value)
            return kind(entries) if kind in (OrderedDict, Counter) else entries
        if isinstance(value, deque):
            return deque(rebuild(list(value), path), value.maxlen)
        if type(value) in (tuple, set, frozenset):
            return type(value)(rebuild(list(value), path))
        if isinstance(value, MutableSequence) and not isinstance(value, bytearray):
            kept = (pair for pair in enumerate(value) if not isinstance(pair[1], _GROUPS))
            return [clean(item, f"{path}[{index}]") for index, item in kept]
        return _copy_without_groups(value, path)

    return clean(value, name)


class _Packer(pickle.Pickler):
    """Drops groups, and keeps tensors' memory out of the pickle.

    Some versions of Megatron replace torch's function for unpickling it with one that fails.
    """

    def __init__(self, stream: io.BytesIO, storages: list[object]) -> None:
        super().__init__(stream)
        self._storages = storages

    def reducer_override(self, value: object) -> Any:
        return (type(None), ()) if isinstance(value, _GROUPS) else NotImplemented

    def persistent_id(self, value: object) -> int | None:
        if not isinstance(value, torch.TypedStorage | torch.UntypedStorage):
            return None
        self._storages.append(value)
        return len(self._storages) - 1


class _Unpacker(pickle.Unpickler):
    def __init__(self, data: bytes, storages: list[object]) -> None:
        super().__init__(io.BytesIO(data))
        self._storages = storages

    def persistent_load(self, number: int) -> object:
        return self._storages[number]


def _copy_without_groups(value: object, path: str) -> object:
    stream, storages = io.BytesIO(), list[object]()
    try:
        _Packer(stream, storages).dump(value)
        return _Unpacker(stream.getvalue(), storages).load()
    except Exception as error:  # an object's own __reduce__ may raise anything
        raise ConfigError(
            f"{path[:200]} is a {type(value).__name__} that cannot be pickled ({error}). "
            "Replace it with plain data."
        ) from error
