"""Start a program's local ranks, for `pgkit run` and `pgkit check`, and say how they ended."""

import contextlib
import logging
import os
import signal
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from types import MappingProxyType

from pgkit.runner.folder import VARIABLE, RunFolder
from pgkit.runner.hangs import Hang

_POLL_SECONDS = 0.1
_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT)


@dataclass(frozen=True)
class Failure:
    """`error` is as "ValueError: ...", or a signal's name. `status` is negative for a signal."""

    rank: int
    status: int
    error: str
    traceback: str = ""


@dataclass(frozen=True)
class RanksEnd:
    """How a launch ended.

    Attributes:
        stopped: Whether `until` ended it.
        failure: The first rank that failed by itself.
        report: The error with which torchrun would have ended.
    """

    statuses: dict[int, int]
    stopped: bool = False
    failure: Failure | None = None
    hang: Hang | None = None
    report: Exception | None = field(default=None, repr=False)


def launch(
    nproc: int,
    module: str,
    words: Sequence[str],
    *,
    environment: Mapping[str, str] = MappingProxyType({}),
    log: Path | None = None,
    until: Callable[[], bool] | None = None,
) -> RanksEnd:
    """Have torchrun start `python -m MODULE WORDS` on each rank. Call it from the main thread.

    A hang, or `until` coming true, kills all ranks and their children. With a `log`, the ranks
    write there and read nothing, and none of their children outlives them.
    """
    from torch.distributed import run
    from torch.distributed.elastic.multiprocessing.api import SignalException
    from torch.distributed.elastic.multiprocessing.errors import ChildFailedError

    # Without an address torchrun takes the host's name, which a laptop may not resolve.
    local = ["--standalone", "--local-addr", "localhost", "--nproc-per-node", str(nproc)]
    report, over = None, threading.Event()
    with contextlib.ExitStack() as stack:
        folder = RunFolder(Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="pgkit-"))))
        stack.enter_context(_process_restored())
        os.environ.update({**environment, VARIABLE: str(folder.path)})
        if log:
            local += ["--log-dir", str(folder.path / "torchrun")]
            stack.enter_context(_writing_to(log))
            stack.callback(_kill_ranks, folder)
        ended = stack.enter_context(ThreadPoolExecutor(1)).submit(_supervise, folder, until, over)
        try:
            run.main([*local, "--module", module, *words])
        except ChildFailedError as error:
            report = error
        except SignalException as error:
            if not log:
                raise  # as torchrun does
            raise SystemExit(128 + error.sigval) from None
        finally:
            over.set()
        statuses = dict.fromkeys(range(nproc), 0)
        statuses |= {r: each.exitcode for r, each in report.failures.items()} if report else {}
        was_killed, hang = ended.result(), folder.read("hang")
        failure = _first_failure(folder, statuses, was_killed)
    return RanksEnd(
        statuses, was_killed and not hang, failure, hang and Hang.from_json(hang), report
    )


def _supervise(folder: RunFolder, until: Callable[[], bool] | None, over: threading.Event) -> bool:
    """Whether it killed the ranks. If `until` raises, it kills them too."""
    try:
        while not ((folder.path / "hang").exists() or (until and until())):
            if over.wait(_POLL_SECONDS):
                return False
        return True
    finally:
        if not over.is_set():
            logging.disable()  # torchrun would report each rank as failed
            _kill_ranks(folder)
            while not over.wait(_POLL_SECONDS):  # a rank may only now have said who it is
                _kill_ranks(folder)


def _kill_ranks(folder: RunFolder) -> None:
    """Each rank leads a process group. Linux also shows the children that have left theirs."""
    ranks, parents = set(folder.by_rank("pid").values()), {}
    for file in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            parents[int(file.name)] = int((file / "stat").read_text().rpartition(")")[2].split()[1])
    # A rank that ended long ago may have left its number to a stranger.
    ranks = {pid for pid in ranks if parents.get(pid, os.getpid()) == os.getpid()}
    family = set(ranks)
    while children := {pid for pid, parent in parents.items() if parent in family} - family:
        family |= children
    for number in (signal.SIGSTOP, signal.SIGKILL):  # so that none sees another go, and complains
        for target in [*(-pid for pid in ranks), *(family - ranks)]:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.kill(target, number)


def _first_failure(folder: RunFolder, statuses: dict[int, int], was_killed: bool) -> Failure | None:
    """A rank that died without a word comes first, since the others then fail for lack of it."""
    errors = {rank: error for rank, error in folder.by_rank("error").items() if statuses[rank]}
    raised = sorted(errors, key=lambda rank: errors[rank]["order"])
    silent = [rank for rank, status in statuses.items() if status and rank not in errors]
    # torchrun ends the others with SIGTERM, and with SIGKILL those that handle it.
    has_cause = was_killed or (raised and not errors[raised[0]]["order"][0])
    ended = (-signal.SIGTERM, -signal.SIGKILL) if has_cause else (-signal.SIGTERM,)
    died = [rank for rank in silent if statuses[rank] not in ended]
    for rank in [*died, *raised, *([] if was_killed else silent)]:
        status = statuses[rank]
        if rank in errors:
            return Failure(rank, status, errors[rank]["error"], errors[rank]["traceback"])
        names = {-number: number.name for number in signal.Signals}
        return Failure(rank, status, names.get(status, f"exit status {status}"))
    return None


@contextlib.contextmanager
def _process_restored() -> Iterator[None]:
    """torchrun leaves its variables and its signal handlers behind."""
    variables, disabled = dict(os.environ), logging.root.manager.disable
    handlers = {number: signal.getsignal(number) for number in _SIGNALS}
    try:
        yield
    finally:
        os.environ.clear()
        os.environ.update(variables)
        logging.disable(disabled)
        for number, handler in handlers.items():
            signal.signal(number, handler)


@contextlib.contextmanager
def _writing_to(log: Path) -> Iterator[None]:
    """The ranks inherit this process's streams."""
    with open(os.devnull) as nothing, open(log, "a") as file, contextlib.ExitStack() as undo:
        for stream in (sys.stdout, sys.stderr):
            stream.flush()
        for descriptor, target in enumerate((nothing, file, file)):
            undo.callback(os.close, saved := os.dup(descriptor))
            undo.callback(os.dup2, saved, descriptor)
            os.dup2(target.fileno(), descriptor)
        undo.callback(sys.stderr.flush)
        yield
