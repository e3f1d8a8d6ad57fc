"""End another thread's wait on a process group or a store, which torch has no call for."""

import contextlib
import os
import socket
import sys
import threading
import traceback
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import ProcessGroup, Store
from torch.distributed import distributed_c10d as c10d

from pgkit.upstream.torch import internals

_UNUSED_TAG = 2**30


def live_groups() -> list[ProcessGroup]:
    return list(c10d._world.pg_map)


def on_gloo(groups: Iterable[ProcessGroup]) -> list[ProcessGroup]:
    return [group for group in groups if all(b.name() == "gloo" for b in _backends(group))]


def abort_groups(groups: Iterable[ProcessGroup]) -> None:
    """Fail every open and later operation on `groups`, here and on their peers."""
    backends = [backend for group in groups for backend in _backends(group)]
    _close_together([backend for backend in backends if backend.name() == "gloo"])
    _abort_together([backend for backend in backends if _is_nccl(backend)])


def outlive_nccl_errors() -> None:
    """Have NCCL groups made from now on abort on an error. By default they end the process."""
    os.environ["TORCH_NCCL_ASYNC_ERROR_HANDLING"] = "2"
    os.environ["TORCH_NCCL_DUMP_ON_TIMEOUT"] = "0"
    os.environ["TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC"] = "0"  # or the abort comes a minute late


def nccl_dumps_on_timeout() -> bool:
    """Only a process's first NCCL group heeds this. Its thread dumps, then ends the process."""
    return os.environ.get("TORCH_NCCL_DUMP_ON_TIMEOUT") != "0"


def may_have_failed_silently(groups: Iterable[ProcessGroup], aborted: Callable[[], bool]) -> bool:
    """An aborted NCCL collective raises nothing, and leaves any values in its output."""
    nccl = [b for group in groups for b in _backends(group) if _is_nccl(b)]
    if not nccl:
        return False
    torch.cuda.synchronize()
    return aborted() or any(backend.get_error().name != "SUCCESS" for backend in nccl)


def is_connecting(thread_id: int) -> bool:
    """Whether that thread is making a group. gloo then waits up to five times its timeout."""
    frame = sys._current_frames().get(thread_id)
    making = internals.new_named_group.__code__
    return frame is not None and any(f.f_code is making for f, _ in traceback.walk_stack(frame))


def hang_up(store: Store) -> None:
    """Fail this process's calls to `store`. Most have no timeout, so a silent host blocks them."""
    while isinstance(store, dist.PrefixStore):
        store = store.underlying_store
    if not isinstance(store, dist.TCPStore):
        return
    host = {(info[4][0], store.port) for info in socket.getaddrinfo(store.host, store.port)}
    for name in os.listdir("/dev/fd"):
        with contextlib.suppress(OSError):  # most descriptors are no connected sockets
            link = socket.socket(fileno=int(name))
            try:
                peer = link.getpeername()
                if isinstance(peer, tuple) and (peer[0].removeprefix("::ffff:"), peer[1]) in host:
                    link.shutdown(socket.SHUT_RDWR)
            finally:
                link.detach()


def _backends(group: ProcessGroup) -> list[Any]:
    by_device = (group._get_backend(device) for device in group._device_types)
    # TORCH_DISTRIBUTED_DEBUG=DETAIL wraps each one.
    inner = (getattr(backend, "wrapped_pg", backend) for backend in by_device)
    return list({backend.name(): backend for backend in inner}.values())


def _is_nccl(backend: Any) -> bool:
    """From torch 2.15, the backend of an "nccl" group calls itself "nccl2"."""
    return "nccl" in backend.name()


def _abort_together(backends: list[Any]) -> None:
    """An abort waits for the GPU, so one by one they can wait for each other's kernels."""
    if not backends:
        return
    if all(hasattr(backend, "_group_start") for backend in backends):
        backends[0]._group_start()
        try:
            for backend in backends:
                backend.abort()
        finally:
            backends[0]._group_end()
    else:  # nccl2 cannot make one call of them
        with ThreadPoolExecutor(len(backends)) as threads:
            list(threads.map(lambda backend: backend.abort(), backends))


def _close_together(backends: list[object]) -> None:
    """Closing a socket waits up to 10 ms for its group's thread, so the groups wait together."""
    # Not a pool, which refuses work once the main thread has ended.
    helpers = [threading.Thread(target=close_sockets, args=[backend]) for backend in backends[1:]]
    for helper in helpers:
        helper.start()
    if backends:
        close_sockets(backends[0])
    for helper in helpers:
        helper.join()


def close_sockets(backend: Any) -> None:
    """gloo's `abort` does nothing, but a receive that times out closes all of a group's sockets."""
    peers = [peer for peer in range(backend.size()) if peer != backend.rank()]
    for interface in range(len(backend.options._devices)):  # a tag picks one
        for peer in peers:
            with contextlib.suppress(RuntimeError):
                receive = backend.recv([torch.zeros(1)], peer, _UNUSED_TAG + interface)
                receive.wait(timedelta(milliseconds=1))
