"""Point-to-point messages between processes that share no world, and may have none."""

from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from pgkit.upstream.torch.aborting import close_sockets


class Link:
    """A bare backend, since torch's `new_group` and `batch_isend_irecv` need a default group."""

    def __init__(
        self, backend: str, store: dist.Store, rank: int, size: int, timeout: timedelta
    ) -> None:
        self._timeout, self._on_nccl = timeout, backend == "nccl"
        self._backend: Any
        if self._on_nccl:
            options = dist.ProcessGroupNCCL.Options()
            options._timeout = timeout
            self.device = torch.device("cuda", torch.cuda.current_device())
            self._backend = dist.ProcessGroupNCCL(store, rank, size, options)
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
