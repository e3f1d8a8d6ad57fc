"""Tell a bug, which must end the run, from the errors that waiting for a lost rank brings."""

import re
from collections.abc import Mapping

import torch.distributed as dist

from pgkit._core.collective import first_failure
from pgkit._core.groups.agreement import is_absence
from pgkit.recovery._errors import RecoveryError
from pgkit.recovery._plan import RankReport

MAX_ATTEMPTS = 3
_MAX_ERROR_LENGTH = 2000
# gloo and nccl2 raise plain RuntimeErrors. Those of gloo name the source file that they come from.
_TRANSPORT = re.compile(
    r"gloo/\S+\.(cc|h):\d|Gloo connect|caused pair closure"
    r"|NCCL (error|communicator|timeout|operation|\w+ failed)"
)
_MISUSE = re.compile(r"ncclInvalid(Usage|Argument)|NCCL.*invalid (usage|argument)")


def is_from_waiting(error: BaseException | None) -> bool:
    """Whether a collective, the store or a meeting of members failed, however it was wrapped."""
    if error is None or _MISUSE.search(str(error)):
        return False
    if isinstance(error, dist.DistError) or is_absence(error):
        return True
    if isinstance(error, RuntimeError) and _TRANSPORT.search(str(error)):
        return True
    return is_from_waiting(error.__cause__)


def describe(error: Exception | None) -> str | None:
    return None if error is None else f"{type(error).__name__}: {error}"[:_MAX_ERROR_LENGTH]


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
