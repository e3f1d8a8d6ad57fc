"""Point-to-point messages between processes that share no world, and may have none."""

import contextlib
import os
from collections.abc import Callable, Iterator
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from pgkit.upstream.torch.aborting import close_sockets


class Link:
    """A bare backend, since torch's `new_group` and `batch_isend_irecv` need a default group.

    NCCL runs on `gpu`, or else on the current one.
    """

    def __init__(
        self,
        backend: str,
        store: dist.Store,
        rank: int,
        size: int,
        timeout: timedelta,
        gpu: torch.device | None = None,
    ) -> None:
        self._timeout, self._on_nccl = timeout, backend == "nccl"
        self._backend: Any
        if self._on_nccl:
            self.device = gpu or torch.device("cuda", torch.cuda.current_device())
            self._backend = _nccl(store, rank, size, timeout, self.device)
            # The first call connects, and needs every rank. A later batch may leave some out.
            self._backend.allreduce([torch.zeros(1, device=self.device)]).wait(timeout)
        else:
            self.device = torch.device("cpu")
            self._backend = dist.ProcessGroupGloo(store, rank, size, timeout)

    def post(self, operations: list[tuple[Tensor, int, bool]]) -> Callable[[], None]:
        """Start to send or receive each `(tensor, peer, outgoing)`. Gives the call that waits."""
        backend = self._backend
        if self._on_nccl:
            backend._start_coalescing()
        works = [
            (backend.send if outgoing else backend.recv)([tensor], peer, 0)
            for tensor, peer, outgoing in operations
        ]
        if self._on_nccl:
            works = [backend._end_coalescing()]

        def wait() -> None:
            for work in works:
                work.wait(self._timeout)

        return wait

    def close(self, *, abort: bool) -> None:
        """With `abort`, peers that are waiting for this rank fail at once."""
        backend, self._backend = self._backend, None
        if self._on_nccl:
            (backend.abort if abort else backend.shutdown)()
        elif abort:
            close_sockets(backend)


def _nccl(store: dist.Store, rank: int, size: int, timeout: timedelta, gpu: torch.device) -> Any:
    kind: Any = dist.ProcessGroupNCCL
    options = kind.Options()
    options._timeout = timeout
    with _raising_on_errors():
        try:  # torch 2.16 connects here, and would guess the GPU from `rank`
            return kind(store, rank, size, options, device_id=gpu)
        except TypeError:  # the older backend takes the GPU of its first tensor
            return kind(store, rank, size, options)


@contextlib.contextmanager
def _raising_on_errors() -> Iterator[None]:
    """A backend made in the block raises in `wait`. By default its watchdog ends the process.

    torch reads these as it makes a backend, so the process's other groups keep their own.
    """
    settings = {"TORCH_NCCL_BLOCKING_WAIT": "1", "TORCH_NCCL_ASYNC_ERROR_HANDLING": "2"}
    before = {name: os.environ[name] for name in settings if name in os.environ}
    os.environ.update(settings)
    try:
        yield
    finally:
        for name in settings:
            os.environ.pop(name, None)
        os.environ.update(before)
