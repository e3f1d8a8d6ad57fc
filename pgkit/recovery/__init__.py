"""Go on training after a rank dies or stalls, and take a new process in its place."""

import pgkit.upstream.megatron  # noqa: F401
from pgkit.recovery.errors import EvictedError, RankLostError, RecoveryError, StoreLostError
from pgkit.recovery.run import Recovery
from pgkit.recovery.shrinking import largest_layout
from pgkit.recovery.trainer import ResilientTrainer

__all__ = [
    "EvictedError",
    "RankLostError",
    "Recovery",
    "RecoveryError",
    "ResilientTrainer",
    "StoreLostError",
    "largest_layout",
]
