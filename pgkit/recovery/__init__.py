"""Go on training after a rank dies or stalls."""

import pgkit._core.compat.megatron  # noqa: F401
from pgkit.recovery._errors import EvictedError, RankLostError, RecoveryError, StoreLostError
from pgkit.recovery._run import Recovery
from pgkit.recovery._shrinking import largest_layout
from pgkit.recovery._trainer import ResilientTrainer

__all__ = [
    "EvictedError",
    "RankLostError",
    "Recovery",
    "RecoveryError",
    "ResilientTrainer",
    "StoreLostError",
    "largest_layout",
]
