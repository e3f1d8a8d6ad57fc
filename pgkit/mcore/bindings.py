"""Rebind names in modules and classes, and put them back."""

from collections.abc import Mapping
from types import ModuleType, TracebackType
from typing import Any

_ABSENT = object()


class Bindings:
    """New values for attributes of some owners. As a context manager it may be nested."""

    def __init__(self, *changes: tuple[object, Mapping[str, object]]) -> None:
        # activate() is on the path of every step, so a module's many names are swapped in bulk.
        self._bulk: list[tuple[dict[str, Any], dict[str, object]]] = []
        self._single: list[tuple[object, str, object]] = []
        self._saved: list[tuple[list[Any], list[Any]]] = []
        for owner, values in changes:
            many = isinstance(owner, ModuleType) and len(values) > 1
            if many and values.keys() <= vars(owner).keys():
                self._bulk.append((vars(owner), dict(values)))
            else:
                self._single += [(owner, name, value) for name, value in values.items()]

    def hidden(self) -> dict[str, Any]:
        """What the outermost entry replaced in the first module that has several new names."""
        bulk, _ = self._saved[0]
        values: dict[str, Any] = bulk[0][1]
        return values

    def __enter__(self) -> None:
        bulk, single = [], []
        for namespace, values in self._bulk:
            bulk.append((namespace, {name: namespace[name] for name in values}))
            namespace.update(values)
        for owner, name, value in self._single:
            single.append((owner, name, owner.__dict__.get(name, _ABSENT)))
            setattr(owner, name, value)
        self._saved.append((bulk, single))

    def __exit__(
        self,
        kind: type[BaseException] | None = None,
        error: BaseException | None = None,
        traceback: TracebackType | None = None,
    ) -> None:
        bulk, single = self._saved.pop()
        for owner, name, value in reversed(single):  # two changes may rebind one name
            if value is _ABSENT:
                delattr(owner, name)
            else:
                setattr(owner, name, value)
        for namespace, values in reversed(bulk):
            namespace.update(values)
