"""Test parallel code on real local ranks. Importing this loads neither torch nor hypothesis."""

from pgkit.testing.launch import RankError, RankTimeoutError, run_ranks
from pgkit.testing.strategies import layouts

__all__ = ["RankError", "RankTimeoutError", "layouts", "run_ranks"]
