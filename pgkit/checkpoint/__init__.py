"""Checkpoints that load on any layout and survive a crash."""

import pgkit._core.compat.megatron  # noqa: F401
from pgkit._core.storage.errors import CheckpointError, NoCheckpointError
from pgkit.checkpoint._background import SaveHandle
from pgkit.checkpoint._load import LoadResult, load_checkpoint
from pgkit.checkpoint._metadata import (
    build_sharded_state_dict_metadata,
    clean_metadata_for_serialization,
)
from pgkit.checkpoint._rng import get_rng_state
from pgkit.checkpoint._save import save_checkpoint

__all__ = [
    "CheckpointError",
    "LoadResult",
    "NoCheckpointError",
    "SaveHandle",
    "build_sharded_state_dict_metadata",
    "clean_metadata_for_serialization",
    "get_rng_state",
    "load_checkpoint",
    "save_checkpoint",
]
