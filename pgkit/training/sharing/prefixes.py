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


def sample_keys(columns: Mapping[str, Sequence[Any]], marks: Sequence[Tensor]) -> list[Key]:
    """For the samples of `pack`, from those of their keys that a model reads, and `media_marks`."""

    def arrays(given: Sequence[Any]) -> list[Key]:
        if not (given and isinstance(given[0], Tensor) and given[0].dim()):
            return []
        on_host = given if all(each.is_cpu for each in given) else to_host(given)
        return [each.int().numpy().reshape(len(each), -1) for each in on_host]

    own = (columns.get(name, ()) for name in ("input_ids", "position_ids", "routed_experts"))
    read = list(filter(None, map(arrays, (*own, marks))))
    keys = read[0] if len(read) == 1 else [np.hstack(each) for each in zip(*read, strict=True)]
    if masks := arrays(columns.get("attention_mask", ())):
        keys = [key[mask[:, 0] != 0] for key, mask in zip(keys, masks, strict=True)]
    return keys


def key_of(columns: Sequence[Tensor]) -> Key:
    """From tensors on the host that have an entry for each token, of any dtypes."""
    return np.concatenate([_bytes_of(each).reshape(len(each), -1) for each in columns], axis=1)


def _bytes_of(tensor: Tensor) -> Key:
    return tensor.detach().flatten().contiguous().view(torch.uint8).numpy()


def common_length(one: Key, other: Key) -> int:
    length = min(len(one), len(other))
    if not length:
        return 0
    differs = (one[:length] != other[:length]).ravel()
    first = int(differs.argmax())
    return first // int(one.shape[1]) if differs[first] else length


def in_tree_order(keys: Sequence[Key]) -> tuple[list[int], list[int]]:
    """The samples' numbers, and how many tokens each has in common with the one before it.

    No earlier sample has more in common with it. A sample that is the beginning of others comes
    after them.
    """
    order = sorted(range(len(keys)), key=lambda number: keys[number].tobytes(), reverse=True)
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
