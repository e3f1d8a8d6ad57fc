"""Random streams from a seed and a rank's coordinates."""

import pgkit._core.compat.megatron  # noqa: F401
from pgkit._core.rng.streams import RandomStreams

__all__ = ["RandomStreams"]
