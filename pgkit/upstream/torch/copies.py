"""Copies between the host and a GPU that do not each make the host wait.

A plain copy, in either direction, waits for all the work that the GPU has queued. So may one with
`non_blocking=True`, unless the host's memory is pinned. With no GPU, these are plain copies.
"""

from collections.abc import Iterable

import torch
from torch import Tensor


def to_device(tensor: Tensor, device: torch.device) -> Tensor:
    """As `tensor.to(device)`. The caller may go on to change its tensor."""
    if not (tensor.is_cpu and device.type == "cuda" and is_dense(tensor)):
        return tensor.to(device)
    return _pinned_like(tensor).copy_(tensor).to(device, non_blocking=True)


def to_host(tensors: Iterable[Tensor]) -> list[Tensor]:
    """As `tensor.cpu()` for each, with one wait for all."""
    copies = Copies()
    on_host = list(map(copies.to_host, tensors))
    copies.wait()
    return on_host


class Copies:
    """Copies that are under way. Leave their memory on the host alone until `wait` has returned."""

    def __init__(self) -> None:
        self._latest: dict[torch.device, torch.cuda.Event] = {}
        self._in_use: list[Tensor] = []

    def copy(self, target: Tensor, source: Tensor) -> Tensor:
        """As `target.copy_(source)`."""
        host, gpu = (target, source) if target.is_cpu else (source, target)
        if not (host.is_cpu and gpu.is_cuda and host.is_contiguous()):
            return target.copy_(source)
        target.copy_(source, non_blocking=True)
        self._latest[gpu.device] = torch.cuda.current_stream(gpu.device).record_event()
        self._in_use.append(host)
        return target

    def to_host(self, tensor: Tensor) -> Tensor:
        """Where its values will be. That is the tensor itself, if it is on the host."""
        return self.copy(_pinned_like(tensor), tensor.detach()) if tensor.is_cuda else tensor.cpu()

    def wait(self) -> None:
        """It costs nothing if the host has waited for the GPU since the last copy was started."""
        for event in self._latest.values():
            if not event.query():
                event.synchronize()
        self._latest.clear()
        self._in_use.clear()


def is_dense(tensor: Tensor) -> bool:
    return tensor.layout == torch.strided and not tensor.is_nested


def _pinned_like(tensor: Tensor) -> Tensor:
    return torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu", pin_memory=True)
