"""Explicit process groups for Megatron-Core.

Importing this package loads neither torch nor Megatron. The names that need them load on first use.
"""

from typing import TYPE_CHECKING

from pgkit.errors import (
    ConfigError,
    GlobalReadError,
    GroupError,
    LayoutError,
    MissingExtraError,
    MissingGroupError,
    PgkitError,
    import_late,
)
from pgkit.layout import Coords, Layout

if TYPE_CHECKING:
    from pgkit.collections import (
        GlobalRead,
        ModuleGroups,
        ProcessGroupCollection,
        RandomStreams,
        audit_globals,
        get_pg_rank,
        get_pg_size,
        replace_mpu,
        resolve_group,
    )

__all__ = [
    "ConfigError",
    "Coords",
    "GlobalRead",
    "GlobalReadError",
    "GroupError",
    "Layout",
    "LayoutError",
    "MissingExtraError",
    "MissingGroupError",
    "ModuleGroups",
    "PgkitError",
    "ProcessGroupCollection",
    "RandomStreams",
    "audit_globals",
    "get_pg_rank",
    "get_pg_size",
    "replace_mpu",
    "resolve_group",
]

if not TYPE_CHECKING:  # a visible __getattr__ would hide typos from users' type checkers

    def __getattr__(name: str) -> object:
        if name not in __all__:
            raise AttributeError(f"module 'pgkit' has no attribute {name!r}")
        value = globals()[name] = import_late("pgkit.collections", name)
        return value


def __dir__() -> list[str]:
    return __all__
