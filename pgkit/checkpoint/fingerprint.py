"""Tell whether two stored values are equal. Equal values need not pickle to equal bytes."""

import copyreg
from collections.abc import Iterator, Mapping
from types import BuiltinFunctionType, FunctionType

import numpy as np
import torch

from pgkit.checkpoint.storage.record import checksum
from pgkit.checkpoint.storage.writer import bytes_of


def fingerprint(value: object, around: tuple[int, ...] = ()) -> str:
    """`around` has the `id` of each object that holds `value`."""
    if id(value) in around:
        return f"cycle to {around.index(id(value))}"
    if isinstance(value, torch.Tensor):
        elements = bytes_of(value.detach().to_dense().contiguous().cpu())
        return f"{tuple(value.shape)}{checksum(elements)}"
    if isinstance(value, np.ndarray | np.generic):
        return f"{value.shape}{checksum(value.tobytes())}"
    inside = (*around, id(value))
    if isinstance(value, Mapping | set | frozenset):
        items = value.items() if isinstance(value, Mapping) else value
        value = sorted(fingerprint(item, inside) for item in items)
    elif isinstance(value, list | tuple | Iterator):
        value = [fingerprint(item, inside) for item in value]
    elif isinstance(value, type | FunctionType | BuiltinFunctionType):
        value = f"{value.__module__}.{value.__qualname__}"
    elif not isinstance(value, int | float | str | bytes | None):
        reducer = copyreg.dispatch_table.get(type(value))
        value = fingerprint(reducer(value) if reducer else value.__reduce_ex__(2), inside)
    return checksum(repr(value).encode())
