"""Stand-ins for experiment trackers, so that a program that logs to one runs without it."""

import inspect
import sys
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any, Self

_TRACKERS = (
    "wandb", "mlflow", "comet_ml", "clearml", "neptune", "neptune_scale", "swanlab", "trackio",
)  # fmt: skip
# For a process that the program starts afresh, which imports the real ones.
OFFLINE = {"WANDB_MODE": "disabled", "SWANLAB_MODE": "disabled", "COMET_START_ONLINE": "0"}


class _Config(dict[str, Any]):
    """A program may read its settings back from `wandb.config`."""

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(name)
        return self[name]

    def __setattr__(self, name: str, value: object) -> None:
        self[name] = value

    def update(self, values: Any = None, **options: object) -> None:  # type: ignore[override]
        super().update(values if isinstance(values, Mapping) else getattr(values, "__dict__", {}))


_config = _Config()


class _Inert:
    """Takes any use, and does nothing. As a path, it is the folder for temporary files."""

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return {"config": _config, "dir": str(self)}.get(name, _Inert())

    def __call__(self, *args: object, **kwargs: object) -> object:
        _config.update(kwargs.get("config"))
        is_decorator = len(args) == 1 and inspect.isfunction(args[0])
        return args[0] if is_decorator else _Inert()

    def __getitem__(self, key: object) -> "_Inert":
        return _Inert()

    def __setitem__(self, key: object, value: object) -> None: ...

    def __iter__(self) -> Iterator[object]:
        return iter(())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None: ...

    def __instancecheck__(self, instance: object) -> bool:
        return False

    def __mro_entries__(self, bases: object) -> tuple[()]:
        return ()

    def __or__(self, other: object) -> Self:  # in an annotation
        return self

    def __fspath__(self) -> str:
        return tempfile.gettempdir()

    __ror__, __str__ = __or__, __fspath__


class _Finder:
    """It answers only for a tracker that is installed, so a program sees the same ones."""

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: object = None
    ) -> ModuleSpec | None:
        if name.partition(".")[0] not in _TRACKERS:
            return None
        # A folder without code, such as the "wandb" of a run's logs, has no origin.
        if "." in name or getattr(PathFinder.find_spec(name), "origin", None):
            return ModuleSpec(name, self, is_package=True)  # type: ignore[arg-type]
        return None

    def create_module(self, spec: ModuleSpec) -> None: ...

    def exec_module(self, module: ModuleType) -> None:
        vars(module).update(__getattr__=_Inert().__getattr__, __version__="999")
        if module.__name__ in ("mlflow", "comet_ml"):  # theirs is a module of functions
            vars(module)["config"] = _Inert()


def replace_trackers() -> None:
    sys.meta_path.insert(0, _Finder())
