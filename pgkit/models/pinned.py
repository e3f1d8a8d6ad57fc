"""Page-locked host memory, which a GPU copies at full speed. Locking is slow, so it is kept."""

import collections
import contextlib
import functools
import mmap
import os
import threading
import weakref
from collections.abc import Callable, Mapping
from pathlib import Path

import attrs
import numpy as np
import torch
from torch import Tensor

from pgkit.arguments import as_count
from pgkit.upstream.torch.copies import Copies

CAP_VARIABLE = "PGKIT_PINNED_BYTES"
_LOCAL_RANKS = ("LOCAL_WORLD_SIZE", "RAY_LOCAL_WORLD_SIZE", "SLURM_NTASKS_PER_NODE")
_SMALLEST = 1 << 16  # torch's own allocator serves smaller buffers


@attrs.define(eq=False)
class Pool:
    """A buffer comes back when the last tensor that views it is gone.

    torch's own pinned allocator rounds each size up to a power of two, and has no cap.

    Attributes:
        cap: The most bytes that are locked at once. Beyond it, buffers are ordinary memory.
        lock: Takes an address and a size, and says whether it could lock them.
        unlock: Takes such an address.
    """

    cap: int
    lock: Callable[[int, int], bool]
    unlock: Callable[[int], object]
    locked: int = 0
    _idle: dict[int, list[np.ndarray]] = attrs.Factory(dict)
    _returned: collections.deque[np.ndarray] = attrs.Factory(collections.deque)
    _guard: threading.Lock = attrs.Factory(threading.Lock)

    def take(self, size: int) -> Tensor | None:
        """`size` bytes, or `None` if they cannot or need not be locked."""
        if size < _SMALLEST:
            return None
        with self._guard:
            block = self._block(-(-size // mmap.PAGESIZE) * mmap.PAGESIZE)
        if block is None:
            return None
        # The collector may run this in any thread, even inside `take`, so it takes no lock.
        weakref.finalize(lease := block[:size], self._returned.append, block)
        return torch.from_numpy(lease)

    def _block(self, size: int) -> np.ndarray | None:
        while self._returned:
            block = self._returned.popleft()
            self._idle.setdefault(len(block), []).append(block)
        if self._idle.get(size):
            return self._idle[size].pop()
        spare = sum(each * len(blocks) for each, blocks in self._idle.items())
        if self.locked - spare + size > self.cap:
            return None
        for blocks in self._idle.values():
            while blocks and self.locked + size > self.cap:
                self.unlock((block := blocks.pop()).ctypes.data)
                self.locked -= len(block)
        block = np.frombuffer(mmap.mmap(-1, size, mmap.MAP_PRIVATE), np.uint8)
        if not self.lock(block.ctypes.data, size):
            return None
        self.locked += size
        return block


def default_cap(environment: Mapping[str, str], gpus: int, cgroup: Path) -> int:
    """Half of the host's or container's memory, shared by its ranks, which may see one GPU each."""
    ranks = max(1, gpus, *(int(environment.get(name) or 1) for name in _LOCAL_RANKS))
    memory = os.sysconf("SC_PHYS_PAGES") * mmap.PAGESIZE
    with contextlib.suppress(OSError, ValueError):  # no container, or a limit of "max"
        memory = min(memory, int((cgroup / "memory.max").read_text()))
    return memory // (2 * ranks)


def _lock(address: int, size: int) -> bool:
    if failed := int(torch.cuda.cudart().cudaHostRegister(address, size, 1)):
        with contextlib.suppress(RuntimeError):  # CUDA reports the failure at the next launch
            torch.ones(1, device="cuda")
    return not failed


@functools.cache
def _cuda_pool() -> Pool:
    share = default_cap(os.environ, torch.cuda.device_count(), Path("/sys/fs/cgroup"))
    cap = as_count(CAP_VARIABLE, os.environ.get(CAP_VARIABLE, share), 0)
    return Pool(cap, _lock, torch.cuda.cudart().cudaHostUnregister)


def pool_for(device: torch.device) -> Pool | None:
    return _cuda_pool() if device.type == "cuda" else None


def _pinned_bytes(size: int, device: torch.device) -> Tensor | None:
    if (pool := pool_for(device)) is None:
        return None
    if device.type == "cuda" and 0 < size < min(_SMALLEST, pool.cap):
        return torch.empty(size, dtype=torch.uint8, pin_memory=True)
    return pool.take(size)


def host_bytes(size: int, device: torch.device) -> Tensor:
    """A buffer on the host, for copies to and from `device`."""
    pinned = _pinned_bytes(size, device)
    # NumPy asks for huge pages, and page faults are most of the cost of a first copy.
    return torch.from_numpy(np.empty(size + 1, np.uint8))[:size] if pinned is None else pinned


def host_copy(tensor: Tensor, copies: Copies) -> Tensor:
    """It has its values once `copies` have been waited for."""
    pinned = _pinned_bytes(tensor.nbytes, tensor.device) if tensor.is_contiguous() else None
    if pinned is None:
        return tensor.detach().to("cpu", copy=True)
    return copies.copy(pinned.view(tensor.dtype).view(tensor.shape), tensor.detach())
