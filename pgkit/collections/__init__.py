"""Live process groups: create, share, look up, activate, close."""

import pgkit._core.compat.megatron  # noqa: F401
from pgkit._core.compat.megatron.audit import GlobalRead, audit_globals
from pgkit._core.groups.collection import ProcessGroupCollection
from pgkit._core.groups.replacing import replace_mpu
from pgkit._core.groups.resolve import get_pg_rank, get_pg_size, resolve_group
from pgkit._core.rng.streams import RandomStreams

__all__ = [
    "GlobalRead",
    "ProcessGroupCollection",
    "RandomStreams",
    "audit_globals",
    "get_pg_rank",
    "get_pg_size",
    "replace_mpu",
    "resolve_group",
]
