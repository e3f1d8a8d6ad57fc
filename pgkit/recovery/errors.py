"""What can end a run, or interrupt it."""

from pgkit.errors import PgkitError


class RecoveryError(PgkitError, RuntimeError):
    """Training cannot go on. Raised as it is when another rank's code failed."""


class RankLostError(RecoveryError):
    """Ranks died or stalled.

    `on_rank_lost` is handed one before each recovery. It is raised if no layout fits on the rest.

    Attributes:
        ranks: The global ranks that were lost.
    """

    def __init__(self, message: str, ranks: tuple[int, ...] = ()) -> None:
        super().__init__(message)
        self.ranks = ranks


class EvictedError(RecoveryError):
    """This rank was silent for too long, and the others went on without it."""


class StoreLostError(RecoveryError):
    """The host of torch's store is gone or silent, so the ranks have nowhere to meet."""
