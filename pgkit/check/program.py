"""Check a script: start its ranks in a sandbox, twice."""

import os
import pickle
import shlex
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

from pgkit.check import driver
from pgkit.check.records import CheckJob
from pgkit.check.sandbox import SandboxError, sandboxed
from pgkit.check.verdict import IncomparableError, Verdict
from pgkit.errors import ConfigError
from pgkit.runner.local import RanksEnd, launch

_TRACEBACK_LINES = 7


def reference_arguments(arguments: Sequence[str], given: str | None) -> list[str]:
    """Flags and `key=value` pairs go after the program's own. Anything else takes their place."""
    try:
        words = shlex.split(given or "")
    except ValueError as error:
        raise ConfigError(f"--reference={given!r} cannot be split into words: {error}.") from None
    adds = not words or words[0].startswith("-") or "=" in words[0]
    return [*arguments, *words] if adds else words


def check_program(
    target: str,
    arguments: Sequence[str],
    *,
    module: bool,
    nproc: int,
    steps: int,
    reference: str | None,
    corrections: bool,
    verbose: bool,
) -> Verdict:
    for_reference = reference_arguments(arguments, reference)

    def start(job: CheckJob) -> str | None:
        order, log = job.folder / "order", job.folder / "log"
        words = for_reference if job.first else list(arguments)
        order.write_bytes(pickle.dumps((job, target, words, module)))
        # The reference has the work of several ranks, so it gets their cores.
        threads = max(min(nproc, os.cpu_count() or 1) // job.world_size, 1)
        variables = {"CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": str(threads)}
        variables["OMP_WAIT_POLICY"] = "PASSIVE"  # threads that spin are slow on a busy machine
        try:
            with (
                tempfile.TemporaryDirectory(prefix="pgkit-sandbox-") as scratch,
                sandboxed(Path(scratch, "files"), writable=[job.folder]) as box,
            ):
                outcome = launch(
                    job.world_size,
                    "pgkit.check.rank",
                    [str(order)],
                    environment=box.environment | variables,
                    log=log,
                    until=job.is_over,
                )
                trouble = _trouble(outcome, is_reference=job.first is not None)
                refused = trouble and box.refused(trouble)
        except SandboxError as error:
            raise IncomparableError(str(error)) from None
        if verbose:
            print(log.read_text(errors="replace"), end="", file=sys.stderr)
        return f"{trouble}\n{refused}" if refused else trouble

    return driver.check(start, nproc, steps, corrections=corrections)


def _trouble(outcome: RanksEnd, *, is_reference: bool) -> str | None:
    if not (failure := outcome.failure):
        return str(outcome.hang) if outcome.hang else None
    lines = [f"Rank {failure.rank} failed with {failure.error}"]
    if "SIGKILL" in failure.error or "allocate" in failure.error or "MemoryError" in failure.error:
        lines.append("The model may be too large for this machine. Try fewer or smaller layers.")
    elif is_reference:
        lines.append("If the program has sizes of its own, give their values in --reference=ARGS.")
    lines += (failure.traceback or "").splitlines()[:-1][-_TRACEBACK_LINES:]
    return "\n".join([*lines, "--verbose shows the program's output."])
