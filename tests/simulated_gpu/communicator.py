"""A communicator with NCCL's rules: how it connects, orders its work, fails and is aborted."""

import concurrent.futures
import itertools
import os
import sys
import threading
import time
import weakref
from datetime import timedelta

import torch
import torch.distributed as dist

from tests.simulated_gpu.compiled import native
from tests.simulated_gpu.streams import wait_for_device
from tests.simulated_gpu.transport import PeerLostError, Transport

_stream_numbers = itertools.count(1)
_live = weakref.WeakSet()


def finish_all(device_index):
    for communicator in list(_live):
        if communicator.device.index == device_index:
            communicator.finish()


class Watchdog:
    """What becomes of a group's failure. Like torch's, it reads its settings when it is made."""

    def __init__(self, timeout):
        self.timeout, self.has_timed_out, self.stopped = timeout, False, threading.Event()
        self.blocks = os.environ.get("TORCH_NCCL_BLOCKING_WAIT") == "1"
        handling = os.environ.get("TORCH_NCCL_ASYNC_ERROR_HANDLING", "3")
        self._ends_process = handling in ("1", "3") and not self.blocks

    def await_timeout(self, started):
        """NCCL need not notice a lost peer, so only an abort or the timeout ends an operation."""
        if self.stopped.wait(started + self.timeout.total_seconds() - time.monotonic()):
            return
        self.has_timed_out = True
        if self._ends_process:
            message = "The simulated NCCL's watchdog caught a timeout, and ends the process."
            print(message, file=sys.stderr, flush=True)
            os.abort()


class Communicator:
    """It runs its operations one after another. Making it blocks until all its ranks have come."""

    def __init__(self, store, rank, size, device, watchdog):
        self.device, self.watchdog = device, watchdog
        native().make_context(device.index)
        if size > 1:
            self._meet(store, rank, size)
        self._transport = Transport(store, rank, size, watchdog.timeout)
        self._thread = concurrent.futures.ThreadPoolExecutor(1, "simulated NCCL")
        self._stream, self._numbers = next(_stream_numbers), itertools.count()
        self._open = []  # the works that were not waited for, which keep their tensors alive
        _live.add(self)

    def submit(self, operation, reads, writes):
        """`operation` is given the transport. The tensors are host aliases of the device's."""
        if self.watchdog.stopped.is_set() or self.watchdog.has_timed_out:
            raise dist.DistBackendError("NCCL communicator was aborted.")
        number = next(self._numbers)
        for tensors, is_written in ((reads, False), (writes, True)):
            for tensor in tensors:
                torch.ops.simulated_gpu.reserve(tensor, is_written, self._stream, number)
        future = self._thread.submit(self._run, operation, writes, time.monotonic())
        self._open.append(work := Work(self, number, future, [*reads, *writes]))
        return work

    def release(self, last_number):
        native().release_tensors(self._stream, last_number)
        self._open = [work for work in self._open if work.number > last_number]

    def finish(self):
        for work in self._open[-1:]:
            work.join()

    def close(self, abort):
        if abort:
            self._transport.break_off()
        self.finish()
        self._thread.shutdown()
        _live.discard(self)

    def _meet(self, store, rank, size):
        visible = os.environ.get("CUDA_VISIBLE_DEVICES")
        index = visible.split(",")[self.device.index] if visible else self.device.index
        store.set(f"place/{rank}", f"device {index} of host {os.environ.get('NCCL_HOSTID', 0)}")
        keys = [f"place/{peer}" for peer in range(size)]
        deadline = time.monotonic() + self.watchdog.timeout.total_seconds()
        while not store.check(keys):  # `wait` would keep other threads from the store
            if self.watchdog.stopped.wait(0.005) or time.monotonic() > deadline:
                raise dist.DistBackendError("NCCL error: not all ranks came to connect.")
        places = [store.get(key).decode() for key in keys]
        for peer, place in enumerate(places):
            if (first := places.index(place)) != peer:
                raise dist.DistBackendError(
                    "NCCL error: invalid usage. "
                    f"Duplicate GPU detected: rank {first} and rank {peer} are both on {place}."
                )

    def _run(self, operation, writes, started):
        """Whether it succeeded. A failed operation raises nothing, and leaves junk."""
        with torch.inference_mode():  # the aliases may have been made in it
            try:
                operation(self._transport)
            except PeerLostError:
                self.watchdog.await_timeout(started)
                for tensor in writes:
                    tensor.fill_(77)
                return False
        return True


class Work:
    def __init__(self, communicator, number, future, tensors):
        self.number, self._tensors = number, tensors
        self._communicator, self._future = communicator, future

    def join(self):
        succeeded = self._future.result()
        self._communicator.release(self.number)
        return succeeded

    def wait(self, timeout=timedelta(0)):
        """Without a timeout only the device's stream waits, so no failure shows."""
        watchdog = self._communicator.watchdog
        if not (timeout or watchdog.blocks):
            self.join()
            return True
        is_sooner = timeout and timeout < watchdog.timeout
        seconds = timeout.total_seconds() if is_sooner else None
        if not (concurrent.futures.wait([self._future], seconds).done and self.join()):
            raise dist.DistBackendError("NCCL operation timed out, or was aborted.")
        wait_for_device(self._communicator.device.index, "collective")
        return True

    def is_completed(self):
        if done := self._future.done():
            self.join()
        return done
