"""Which samples begin alike, and for how long. It needs no processes."""

import hashlib
import itertools
from collections.abc import Iterator, Mapping, Sequence
from numbers import Number
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from pgkit.upstream.torch.copies import to_host

Key = NDArray[np.integer]  # [tokens, columns]: two tokens are equal where their rows are
_RANDOM = np.random.default_rng(0).integers(2**31, size=1 << 16, dtype=np.int32)


def sample_keys(columns: Mapping[str, Sequence[Any]], marks: Sequence[Tensor]) -> list[Key]:
    """For the samples of `pack`, from those of their keys that a model reads, and `media_marks`.

    Routes are only a checksum here, since they are large. The step compares them whole.
    """

    def arrays(given: Sequence[Any]) -> list[Key]:
        if not (given and isinstance(given[0], Tensor) and given[0].dim()):
            return []
        on_host = given if all(each.is_cpu for each in given) else to_host(given)
        return [(each.int() if each.is_floating_point() else each).numpy() for each in on_host]

    starts = [each == 0 for each in arrays(columns.get("position_ids", ()))]
    routes = list(map(_checksums, arrays(columns.get("routed_experts", ()))))
    read = filter(None, (starts, routes, arrays(marks)))
    masks, keys = arrays(columns.get("attention_mask", ())), []
    for number, own in enumerate(zip(arrays(columns["input_ids"]), *read, strict=True)):
        key = np.column_stack(own) if len(own) > 1 else own[0][:, None]
        key = key[masks[number] != 0] if masks and masks[0].ndim == 1 else key
        if starts:
            key[:1, 1] = True  # wherever its positions begin
        keys.append(key if key.base is not None else key.astype(np.int32))  # a view costs nothing
    return keys


def _checksums(routes: Key) -> Key:
    """One for each token, which does not depend on the order of a layer's experts."""
    by_layer = _RANDOM[routes.astype(np.uint16)].sum(-1, dtype=np.int32).reshape(len(routes), -1)
    checksums: Key = by_layer @ (_RANDOM[: by_layer.shape[1]] | 1)
    return checksums


def key_of(columns: Sequence[Tensor]) -> Key:
    """From tensors on the host that have an entry for each token, of any dtypes."""
    return np.concatenate([_bytes_of(each).reshape(len(each), -1) for each in columns], axis=1)


def _bytes_of(tensor: Tensor) -> Key:
    return tensor.detach().flatten().contiguous().view(torch.uint8).numpy()


def common_length(one: Key, other: Key) -> int:
    if not (length := min(len(one), len(other))):
        return 0
    differs = (one[:length] != other[:length]).ravel()
    first = int(differs.argmax())
    return first // int(one.shape[1]) if differs[first] else length


def in_tree_order(keys: Sequence[Key]) -> tuple[list[int], list[int]]:
    """The samples' numbers, and how many tokens each has in common with the one before it.

    No earlier sample has more in common with it. A sample that is the beginning of others comes
    after them.
    """
    dtype = np.uint8 if all(key.itemsize == 1 for key in keys) else np.int32  # one for all keys
    texts = [key.astype(dtype, copy=False).tobytes() for key in keys]
    order = sorted(range(len(keys)), key=texts.__getitem__, reverse=True)
    common = (common_length(keys[one], keys[other]) for one, other in itertools.pairwise(order))
    return order, [0, *common] if order else []


def numbered_by_content(values: Sequence[object]) -> list[int]:
    """Equal values get equal numbers. They are tensors, such as images, or lists of them."""
    tensors = {_memory_of(each): each for each in _tensors_in(values)}
    digests = {
        memory: (each.dtype, each.shape, hashlib.sha256(_bytes_of(each).data).digest())
        for memory, each in zip(tensors, to_host(tensors.values()), strict=True)
    }

    def content(value: object) -> object:
        if isinstance(value, Tensor):
            return digests[_memory_of(value)]
        if isinstance(value, list | tuple):
            return tuple(map(content, value))
        return value if value is None or isinstance(value, Number | str) else (id(value), ...)

    numbers: dict[object, int] = {}
    return [numbers.setdefault(content(value), len(numbers)) for value in values]


def _tensors_in(value: object) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    for each in value if isinstance(value, list | tuple) else ():
        yield from _tensors_in(each)


def _memory_of(tensor: Tensor) -> object:
    return tensor.device, tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()
