"""Pickle values for another process, with the elements of tensors in torch's file format.

torch's own pickling of a tensor ends in `torch.storage._load_from_bytes`. Megatron replaces that
function with one that cannot read what torch 2.16 writes.
"""

import io
import pickle
from typing import Any

import torch


def dumps(value: object, device: str | None = None) -> bytes:
    """Bytes for `pickle.loads`. Tensors arrive on `device`, by default on the one they are on."""
    stream = io.BytesIO()
    _Pickler(stream, device).dump(value)
    return stream.getvalue()


class _Pickler(pickle.Pickler):
    def __init__(self, stream: io.BytesIO, device: str | None) -> None:
        super().__init__(stream)
        self._device = device

    def reducer_override(self, value: object) -> Any:
        if not torch.is_storage(value):
            return NotImplemented
        stream = io.BytesIO()
        torch.save(value, stream)
        return _load_storage, (stream.getvalue(), self._device)


def _load_storage(data: bytes, device: str | None) -> object:
    return torch.load(io.BytesIO(data), map_location=device, weights_only=True)
