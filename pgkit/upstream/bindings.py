"""Set attributes for a while, and put them back. Patches do so through `patches`."""

import inspect
from collections.abc import Callable, Mapping
from operator import itemgetter
from types import FunctionType, ModuleType, TracebackType
from typing import Any

import torch

Change = tuple[object, Mapping[str, object]]  # an owner, and new values for its attributes
_ABSENT = object()
_MANY = 8


class _Slots(dict[str, Any]):
    """Attributes that are in no `__dict__`: a function's code and defaults, or a module's class."""

    def __init__(self, owner: object) -> None:
        self._owner = owner

    def get(self, name: str, default: object = None, /) -> Any:
        return getattr(self._owner, name, default)


class Bindings:
    """New values for attributes of some owners. As a context manager it may be nested."""

    def __init__(self, *changes: Change) -> None:
        self.changes = changes
        # activate() is on the path of every step, so a module's many names are swapped in bulk.
        self._bulk: list[tuple[dict[str, object], itemgetter[object], dict[str, object]]] = []
        self._single: list[tuple[object, Mapping[str, object], str, object]] = []
        self._saved: list[tuple[list[Any], list[object]]] = []
        for owner, values in changes:
            has_slots = isinstance(owner, FunctionType) or "__class__" in values
            own = _Slots(owner) if has_slots else vars(owner)
            many = isinstance(owner, ModuleType) and len(values) >= _MANY
            if many and values.keys() <= own.keys():
                self._bulk.append((own, itemgetter(*values), dict(values)))
            else:
                self._single += [(owner, own, name, value) for name, value in values.items()]

    def __add__(self, other: "Bindings") -> "Bindings":
        return Bindings(*self.changes, *other.changes)

    def hidden(self) -> dict[str, object]:
        """What the outermost entry replaced in the first module that has many new names."""
        bulk, _ = self._saved[0]
        return dict(zip(self._bulk[0][2], bulk[0], strict=True))

    def __enter__(self) -> None:
        bulk, single = [], []
        for own, read, values in self._bulk:
            bulk.append(read(own))
            own.update(values)
        for owner, names, name, value in self._single:
            single.append(names.get(name, _ABSENT))
            setattr(owner, name, value)
        self._saved.append((bulk, single))

    def __exit__(
        self,
        kind: type[BaseException] | None = None,
        error: BaseException | None = None,
        traceback: TracebackType | None = None,
    ) -> None:
        bulk, single = self._saved.pop()
        for owner, _, name, _ in reversed(self._single):  # two changes may set one name
            if (value := single.pop()) is _ABSENT:
                delattr(owner, name)
            else:
                setattr(owner, name, value)
        for own, _, values in reversed(self._bulk):
            own.update(zip(values, bulk.pop(), strict=True))


def temporarily(owner: object, **fields: object) -> Bindings:
    """Set fields of one object, such as a config. To change a module or a class is a patch."""
    if isinstance(owner, ModuleType | type):
        raise TypeError(f"{owner} is shared by the process. Register a patch for it.")
    return Bindings((owner, fields))


class _Overlay:
    """A module with a few names replaced."""

    def __init__(self, module: object, **names: object) -> None:
        vars(self).update(names, _module=module)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._module, name)


def with_distributed(module: ModuleType, **names: object) -> Change:
    """Replace names of `torch.distributed`, for the code of one module alone."""
    return module, {"torch": _Overlay(torch, distributed=_Overlay(torch.distributed, **names))}


def original_of(function: Any) -> Callable[..., Any]:
    """A copy that goes on doing what `function` does now, even once that is diverted."""
    copy = FunctionType(
        function.__code__, function.__globals__, function.__name__, function.__defaults__
    )
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy


def diverted(function: Any, replacement: Callable[..., object]) -> Change:
    """Send the calls of a module's function elsewhere. Unlike a new name, this reaches imports."""
    relay = _relay.__code__.replace(co_name=function.__name__)
    values = {"__signature__": inspect.signature(function), "__code__": relay}
    return function, values | {"__kwdefaults__": {"_pgkit_replacement": replacement}}


def _relay(*args: object, _pgkit_replacement: Callable[..., object], **kwargs: object) -> object:
    return _pgkit_replacement(*args, **kwargs)
