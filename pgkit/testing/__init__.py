"""Test parallel code on real local ranks. Importing this loads neither torch nor hypothesis."""

from pgkit.check.verdict import Difference, Verdict
from pgkit.testing.comparing import CheckError, check_layouts
from pgkit.testing.launch import RankError, RankTimeoutError, run_ranks
from pgkit.testing.strategies import layouts

__all__ = [
    "CheckError",
    "Difference",
    "RankError",
    "RankTimeoutError",
    "Verdict",
    "check_layouts",
    "layouts",
    "run_ranks",
]
