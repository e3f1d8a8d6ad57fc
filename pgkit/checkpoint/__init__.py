"""Checkpoints that load on any layout and survive a crash."""

import pgkit.upstream.megatron  # noqa: F401
from pgkit.checkpoint.background import SaveHandle
from pgkit.checkpoint.load import LoadResult, load_checkpoint
from pgkit.checkpoint.metadata import (
    build_sharded_state_dict_metadata,
    clean_metadata_for_serialization,
)
from pgkit.checkpoint.rng import get_rng_state
from pgkit.checkpoint.save import save_checkpoint
from pgkit.checkpoint.storage.errors import CheckpointError, NoCheckpointError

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
