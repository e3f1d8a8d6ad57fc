"""Random streams from a seed and a rank's coordinates."""

from pgkit.rng._streams import RandomStreams

__all__ = ["RandomStreams"]
