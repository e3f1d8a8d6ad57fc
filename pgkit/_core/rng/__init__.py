"""Random streams from a seed and a rank's coordinates."""
