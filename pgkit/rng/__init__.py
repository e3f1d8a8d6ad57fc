"""Random streams from a seed and a rank's coordinates."""

import pgkit.upstream.megatron  # noqa: F401
from pgkit.rng.streams import RandomStreams

__all__ = ["RandomStreams"]
