"""Tell a bug, which must end the run, from the errors that waiting for a lost rank brings."""

from collections.abc import Mapping

from pgkit.collections.collective import first_failure
from pgkit.collections.failures import is_from_waiting
from pgkit.recovery.errors import RecoveryError
from pgkit.recovery.plan import RankReport

MAX_ATTEMPTS = 3


def fatal_error(
    reports: Mapping[int, RankReport], own: Exception | None, attempts: int
) -> Exception | None:
    """What this rank raises after an alarm in which nobody was lost. `None` means try again.

    Args:
        own: What this rank caught.
        attempts: How many such alarms there have been since the run last got further.
    """
    faults = {rank: report.error for rank, report in reports.items() if report.own_fault}
    if faults and own is not None and not is_from_waiting(own):
        return own
    if faults:
        error = RecoveryError(f"Training stopped, because {_first(faults)}")
    elif attempts >= MAX_ATTEMPTS:
        errors = {rank: report.error for rank, report in reports.items() if report.error}
        error = RecoveryError(
            f"The ranks failed {attempts} times in a row, though none was lost. Check that all "
            "make the same collective calls, or raise the timeout."
            + (f" The last time, {_first(errors)}" if errors else "")
        )
    else:
        return None
    error.__cause__ = own
    return error


def _first(errors: Mapping[int, str | None]) -> str:
    ranks, first = first_failure(errors)
    return f"{ranks.lower()} met {first}"
