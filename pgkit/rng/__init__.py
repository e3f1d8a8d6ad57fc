"""Random streams from a seed and a rank's coordinates."""

import pgkit.mcore.loading  # noqa: F401
from pgkit.rng._streams import RandomStreams

__all__ = ["RandomStreams"]
