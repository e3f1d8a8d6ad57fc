"""`pgkit run --audit`: the lines of a program that still rely on global parallel state."""

import contextlib
import json
import os
import sys
from collections.abc import Iterable, Iterator
from datetime import timedelta
from types import FrameType

import torch.distributed as dist

from pgkit.collections import audit
from pgkit.layout.ranks import name_ranks
from pgkit.polling import polls
from pgkit.runner.explicit_forms import explicit_form, form_of_call

_Read = tuple[str, int, str, str]  # file, line, what it calls, and the explicit form
_WAIT_SECONDS = 60.0
_NOT_THE_PROGRAM = ("megatron", "pgkit", "torch", "contextlib", "functools")


@contextlib.contextmanager
def reported_at_the_end() -> Iterator[None]:
    """Rank 0 prints the reads of all ranks. A rank that fails prints its own."""
    rank, size = int(os.environ["RANK"]), int(os.environ.get("WORLD_SIZE", "1"))
    store, reads, failed = _open_store(rank, size), set[_Read](), True

    def note(name: str, caller: FrameType) -> None:
        if read := _read_by_program(name, caller):
            reads.add(read)

    try:
        with audit.watching(note):
            yield
        failed = False
    except SystemExit as leaving:
        failed = bool(leaving.code)
        raise
    finally:
        if failed or store is None:
            _report(reads, f" on rank {rank}" if size > 1 else "")
        else:
            _report_for_all(store, rank, size, reads)


def _open_store(rank: int, size: int) -> dist.Store | None:
    """The program's own store, opened first so that it outlives the program's groups."""
    if size == 1:
        return None
    host, port = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
    serves = rank == 0 and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True"
    store = dist.TCPStore(
        host, port, None, serves, timedelta(minutes=30), wait_for_workers=False, multi_tenant=True
    )
    return dist.PrefixStore(f"pgkit/audit/{os.environ.get('TORCHELASTIC_RESTART_COUNT')}", store)


def _read_by_program(name: str, caller: FrameType) -> _Read | None:
    """The program's line behind a read. Megatron's own count only if it was passed no groups."""
    if audit.package_of(caller) not in _NOT_THE_PROGRAM:
        return caller.f_code.co_filename, caller.f_lineno, name, explicit_form(name)
    falls_back = "use_mpu_process_groups" in caller.f_code.co_qualname
    entry = caller  # the outermost frame of Megatron's, inside any wrapper of pgkit's
    while caller.f_back and audit.package_of(caller.f_back) in _NOT_THE_PROGRAM:
        caller = caller.f_back
        entry = caller if audit.package_of(caller) == "megatron" else entry
    if not (program := caller.f_back) or program.f_code.co_filename.startswith("<frozen"):
        return None
    code = entry.f_code
    called = code.co_qualname.removesuffix(".__init__")
    arguments = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
    form = form_of_call(called, [name for name in arguments if entry.f_locals.get(name) is None])
    if falls_back and not form:
        form = (
            "groups" if called.endswith("use_mpu_process_groups") else "pass pg_collection=groups"
        )
    return (program.f_code.co_filename, program.f_lineno, called, form) if form else None


def _report_for_all(store: dist.Store, rank: int, size: int, reads: set[_Read]) -> None:
    if rank:
        with contextlib.suppress(dist.DistError):  # rank 0 serves the store, and may have left
            return store.set(str(rank), json.dumps(list(reads)))
        return _report(reads, f" on rank {rank}")
    waiting = set(range(1, size))
    for _ in polls(_WAIT_SECONDS):
        for peer in [peer for peer in waiting if store.check([str(peer)])]:
            reads.update(map(tuple, json.loads(store.get(str(peer)))))
            waiting.remove(peer)
        if not waiting:
            return _report(reads, "")
    return _report(reads, f" ({name_ranks(waiting).lower()} had not finished, so may have more)")


def _report(reads: Iterable[_Read], scope: str) -> None:
    lines = [
        f"  {_shortened(file)}:{line}: {name} -> {form}" for file, line, name, form in sorted(reads)
    ]
    count = f"{len(lines)} {'use' if len(lines) == 1 else 'uses'}"
    heading = f"pgkit audit: {count} of global parallel state{scope}{':' if lines else '.'}"
    sys.stdout.flush()
    print("\n".join([heading, *lines]), file=sys.stderr, flush=True)


def _shortened(file: str) -> str:
    return file.removeprefix(os.getcwd() + os.sep)
