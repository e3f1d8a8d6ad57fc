"""`run_ranks`: start local ranks, gather their results, and end them."""

import contextlib
import math
import multiprocessing
import os
import pickle
import signal
import socket
import sys
import tempfile
import time
from collections.abc import Callable, Collection, Iterator
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any, TypeVar

import attrs

from pgkit.arguments import as_count, as_timeout
from pgkit.errors import ConfigError, PgkitError
from pgkit.layout.ranks import MAX_LOCAL_RANKS
from pgkit.testing import gpus

T = TypeVar("T")

_DEATH_NOTICE_SECONDS = 1.0
_LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"
_FEATURES = ("pgkit.hf", "pgkit.recovery", "pgkit.reshard", "pgkit.rollout", "pgkit.witness")

_nccl_for_gloo = _replaces_mpu = False


class RankError(PgkitError, RuntimeError):
    """A rank raised or died. The message holds its traceback."""


class RankTimeoutError(RankError, TimeoutError):
    """The ranks did not finish in time. The message holds each one's stack."""


@attrs.frozen
class _Rank:
    number: int
    process: BaseProcess
    pipe: Connection
    stack_file: Path


@contextlib.contextmanager
def nccl_for_gloo() -> Iterator[None]:
    """Inside the block, ranks that would use gloo use NCCL for their models."""
    global _nccl_for_gloo
    gpus.require_gpu("--rank-backend nccl")
    before, _nccl_for_gloo = _nccl_for_gloo, True
    try:
        yield
    finally:
        _nccl_for_gloo = before


@contextlib.contextmanager
def mpu_replaced_everywhere() -> Iterator[None]:
    """`replace_mpu()`, in this process and in the ranks that it starts."""
    from pgkit.collections import replace_mpu

    global _replaces_mpu
    before, _replaces_mpu = _replaces_mpu, True
    try:
        with replace_mpu():
            yield
    finally:
        _replaces_mpu = before


def run_ranks(
    fn: Callable[..., T],
    world_size: int,
    *args: object,
    timeout: float = 120.0,
    backend: str | None = "gloo",
    cuda: bool = False,
    expendable: Collection[int] = (),
) -> list[T]:
    """Call `fn(*args)` on `world_size` new local ranks, and return each rank's result.

    Ranks fork from a server that has torch and Megatron loaded, so only the first call is slow.
    They see the variables that `torchrun` sets. However the call ends, no rank is left running.

    ```python
    def total() -> int:
        value = torch.tensor(dist.get_rank())
        dist.all_reduce(value)
        return int(value)

    assert run_ranks(total, 4) == [6, 6, 6, 6]
    ```

    Args:
        fn: A function at the top level of a module. A script needs a `__main__` guard.
        world_size: How many ranks to start, at most 256.
        *args: Pickled to each rank, as results are pickled back.
        timeout: Seconds from the ranks' start until they are ended.
        backend: For `init_process_group`. With `None`, `fn` makes that call itself. NCCL
            ranks share GPUs if there are too few.
        cuda: Let the ranks see the GPUs, as NCCL ranks always do. They then start afresh, slowly.
        expendable: Ranks that a fault test may kill or freeze. They are not waited for, and their
            result is `None` unless they finish.

    Raises:
        RankError: A rank raised or died.
        RankTimeoutError: The time ran out.
    """
    from pgkit.upstream.torch.pickling import dumps

    world_size = as_count("world_size", world_size, most=MAX_LOCAL_RANKS)
    timeout = timeout if timeout == math.inf else as_timeout(timeout).total_seconds()
    try:
        call = dumps((fn, args))
    except (pickle.PicklingError, AttributeError, TypeError) as error:
        raise ConfigError(
            f"{fn!r} or its arguments cannot be sent to the ranks: {error}. "
            "Define the function at the top level of a module, and pass plain data."
        ) from error
    nccl = "nccl" in str(backend).lower()
    if nccl:
        gpus.require_gpu(f"backend={backend!r}")
    moved = _nccl_for_gloo and (backend is None or backend.lower() == "gloo")
    cuda = cuda or nccl or moved
    gpu_count = gpus.gpu_count() if nccl or moved or (cuda and backend is None) else 0
    with _started(call, world_size, backend, cuda, gpu_count, moved) as ranks:
        return _gather(ranks, timeout, set(expendable))


def process_context(cuda: bool, preloaded: list[str]) -> Any:
    """How ranks start. CUDA does not survive a fork, so those that see GPUs start afresh."""
    context = multiprocessing.get_context("spawn" if cuda else "forkserver")
    context.set_forkserver_preload(preloaded)
    return context


@contextlib.contextmanager
def _started(
    call: bytes, world_size: int, backend: str | None, cuda: bool, gpu_count: int, moved: bool
) -> Iterator[list[_Rank]]:
    """Ranks that may use NCCL have GPUs to sit on. `moved` ones were written for gloo."""
    from torch.distributed import TCPStore

    from pgkit.testing.rank import serve

    # Every rank imports the caller's module, so the server imports what that is likely to need.
    test_tools = [name for name in ("pytest", "hypothesis") if name in sys.modules]
    features = [name for name in _FEATURES if name in sys.modules]
    context = process_context(cuda, [*test_tools, "pgkit.testing.preload", *features])

    # The caller hosts the store, as torchrun's agent does, so it outlives any rank.
    listener = socket.create_server(("127.0.0.1", 0), backlog=MAX_LOCAL_RANKS)
    host, port = listener.getsockname()
    store = TCPStore(
        host, port, None, True, wait_for_workers=False, master_listen_fd=listener.detach()
    )
    shared = os.environ | {
        "MASTER_ADDR": host,
        "MASTER_PORT": str(port),
        "WORLD_SIZE": str(world_size),
        "LOCAL_WORLD_SIZE": str(world_size),
        "TORCHELASTIC_USE_AGENT_STORE": "True",
        "GLOO_SOCKET_IFNAME": _LOOPBACK,
    }
    if not cuda:
        shared["CUDA_VISIBLE_DEVICES"] = ""
    ranks: list[_Rank] = []
    with tempfile.TemporaryDirectory(prefix="pgkit-ranks-") as folder:
        try:
            for number in range(world_size):
                environment = shared | {"RANK": str(number), "LOCAL_RANK": str(number)}
                environment |= gpus.sharing_variables(number, world_size, gpu_count)
                stack_file = Path(folder, str(number))
                pipe, ranks_end = context.Pipe(duplex=False)
                with ranks_end:
                    arguments = (
                        call,
                        environment,
                        backend,
                        moved,
                        _replaces_mpu,
                        str(stack_file),
                        ranks_end,
                    )
                    process = context.Process(target=serve, args=arguments, name=f"rank {number}")
                    process.start()
                ranks.append(_Rank(number, process, pipe, stack_file))
            yield ranks
        finally:
            _end(ranks)
            del store


def _gather(ranks: list[_Rank], timeout: float, expendable: set[int]) -> list[Any]:
    results: list[object] = [None] * len(ranks)
    running = {rank.number: rank for rank in ranks}
    deadline = time.monotonic() + timeout
    failure = None
    while running and (running.keys() - expendable or len(expendable) == len(ranks)):
        watched = [end for rank in running.values() for end in (rank.pipe, rank.process.sentinel)]
        left = None if math.isinf(deadline) else max(deadline - time.monotonic(), 0)
        if not wait(watched, left):
            if failure:
                break
            raise RankTimeoutError(
                f"Ranks {sorted(running)} did not finish within {timeout:g} s.\n"
                + _stacks(list(running.values()))
            )
        for rank in [r for r in running.values() if r.pipe.poll() or not r.process.is_alive()]:
            del running[rank.number]
            match _report(rank):
                case (True, result):
                    results[rank.number] = result
                case (False, trace) if not failure:
                    failure = f"Rank {rank.number} of {len(ranks)} failed:\n{trace}"
                    # A death would explain this error, and peers may notice one before we do.
                    deadline = time.monotonic() + _DEATH_NOTICE_SECONDS
                case None if rank.number not in expendable:
                    raise RankError(_describe_death(rank))
    if failure:
        raise RankError(failure)
    return results


def _report(rank: _Rank) -> object:
    with contextlib.suppress(EOFError, OSError):
        if rank.pipe.poll():
            return pickle.loads(rank.pipe.recv_bytes())
    return None


def _describe_death(rank: _Rank) -> str:
    rank.process.join(5)
    code = rank.process.exitcode
    if code is not None and code < 0:
        return f"Rank {rank.number} was killed by {signal.Signals(-code).name}."
    return (
        f"Rank {rank.number} exited with code {code} and no result. "
        "If this is a script, does it call run_ranks under `if __name__ == '__main__':`?"
    )


def _stacks(ranks: list[_Rank]) -> str:
    listening = [rank for rank in ranks if rank.stack_file.exists()]
    for rank in listening:
        with contextlib.suppress(ProcessLookupError):
            os.kill(_pid(rank), signal.SIGUSR1)
    deadline = time.monotonic() + 3
    while time.monotonic() < deadline:
        dumped = all(rank.stack_file.stat().st_size for rank in listening)
        time.sleep(0.1)  # also lets a dump that has begun finish
        if dumped:
            break
    stacks = {rank.number: rank.stack_file.read_text() for rank in listening}
    return "\n".join(
        f"--- rank {rank.number} ---\n{stacks.get(rank.number) or 'no stack: it does not respond'}"
        for rank in ranks
    )


def _pid(rank: _Rank) -> int:
    assert rank.process.pid is not None
    return rank.process.pid


def _end(ranks: list[_Rank]) -> None:
    for rank in ranks:
        rank.process.kill()
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(_pid(rank), signal.SIGKILL)
    for rank in ranks:
        rank.process.join()
        rank.process.close()
        rank.pipe.close()
