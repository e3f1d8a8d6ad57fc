"""Live process groups: create, share, look up, activate, close."""

import pgkit.upstream.megatron  # noqa: F401
from pgkit.collections.audit import GlobalRead, audit_globals
from pgkit.collections.collection import ProcessGroupCollection
from pgkit.collections.modules import ModuleGroups
from pgkit.collections.replacing import replace_mpu
from pgkit.collections.resolve import get_pg_rank, get_pg_size, resolve_group
from pgkit.rng.streams import RandomStreams

__all__ = [
    "GlobalRead",
    "ModuleGroups",
    "ProcessGroupCollection",
    "RandomStreams",
    "audit_globals",
    "get_pg_rank",
    "get_pg_size",
    "replace_mpu",
    "resolve_group",
]
