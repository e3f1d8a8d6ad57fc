"""Pickle calls and results, with the elements of tensors in torch's file format.

torch's own pickling of a tensor ends in `torch.storage._load_from_bytes`. Megatron replaces that
function with one that cannot read what torch 2.16 writes.
"""

import io
import pickle
from typing import Any

import torch


def dumps(value: object) -> bytes:
    """Bytes for `pickle.loads`."""
    stream = io.BytesIO()
    _Pickler(stream).dump(value)
    return stream.getvalue()


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: object) -> Any:
        if not torch.is_storage(value):
            return NotImplemented
        stream = io.BytesIO()
        torch.save(value, stream)
        return _load_storage, (stream.getvalue(),)


def _load_storage(data: bytes) -> Any:
    return torch.load(io.BytesIO(data), weights_only=True)
