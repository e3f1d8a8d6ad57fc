"""Live process groups: create, share, look up, activate, close."""

import pgkit.mcore.loading  # noqa: F401
from pgkit.collections._collection import ProcessGroupCollection
from pgkit.collections._resolve import get_pg_rank, get_pg_size, resolve_group
from pgkit.mcore.audit import GlobalRead, audit_globals
from pgkit.rng import RandomStreams

__all__ = [
    "GlobalRead",
    "ProcessGroupCollection",
    "RandomStreams",
    "audit_globals",
    "get_pg_rank",
    "get_pg_size",
    "resolve_group",
]
