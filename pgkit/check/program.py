"""Check a script: start its ranks in a sandbox, twice."""

import os
import pickle
import re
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
from pgkit.runner.hangs import Hang
from pgkit.runner.local import Failure, launch

_TRACEBACK_LINES = 7
_COMPLAINT = re.compile(r"^(\S+: error|Error): .*", re.MULTILINE)  # argparse's, or click's
_OWN_FLAGS = {"--nproc", "--steps", "--reference", "--corrections", "--json", "--verbose"}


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

    def start(job: CheckJob) -> str | Hang | None:
        order, log = job.folder / "order", job.folder / "log"
        words = for_reference if job.first else list(arguments)
        log.write_text("")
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
        except SandboxError as error:
            raise IncomparableError(str(error)) from None
        output = log.read_text(errors="replace")
        if verbose:
            print(output, end="", file=sys.stderr)
        if not outcome.failure:
            return outcome.hang
        trouble = describe_failure(outcome.failure, output, words, is_reference=bool(job.first))
        return "\n".join(filter(None, [trouble, box.refused(trouble)]))

    return driver.check(start, nproc, steps, corrections=corrections)


def describe_failure(
    failure: Failure, output: str, words: Sequence[str], *, is_reference: bool
) -> str:
    """A parser gives its reason in the program's `output`, and only a status in the error."""
    lines = [f"Rank {failure.rank} failed with {failure.error}"]
    if failure.error.startswith("SystemExit") and (said := _COMPLAINT.search(output)):
        late = _OWN_FLAGS.intersection(word.partition("=")[0] for word in words)
        flags = [flag for flag in sorted(late) if flag in said[0]]
        advice = [f"Put pgkit's own {flag} before the script's name." for flag in flags]
        return "\n".join([*lines, said[0], *advice])
    if "SIGKILL" in failure.error or "allocate" in failure.error or "MemoryError" in failure.error:
        lines.append("The model may be too large for this machine. Try fewer or smaller layers.")
    elif is_reference:
        lines.append("If the program has sizes of its own, give their values in --reference=ARGS.")
    lines += (failure.traceback or "").splitlines()[:-1][-_TRACEBACK_LINES:]
    return "\n".join([*lines, "--verbose shows the program's output."])
