"""Find who else uses a tensor's memory. torch cannot say, so Python's collector is asked."""

import gc
from collections import defaultdict
from collections.abc import Iterator
from typing import Any, TypeVar

import torch
from torch import Tensor

_Kind = TypeVar("_Kind")


def live(kind: type[_Kind], known: Tensor) -> list[_Kind]:
    """The process's objects of this class.

    `gc.freeze()`, which vLLM calls, hides objects. If it hides `known`, it is lifted for a moment.
    """
    kinds = {*_with_subclasses(kind), type(known)}
    found = [each for each in gc.get_objects() if type(each) in kinds]
    if not any(each is known for each in found) and gc.get_freeze_count():  # counting is slow
        gc.unfreeze()
        gc.collect()  # or garbage would be frozen too
        found = [each for each in gc.get_objects() if type(each) in kinds]
        gc.freeze()
    return [each for each in found if issubclass(type(each), kind)]


def tensors_by_storage(known: Tensor) -> dict[int, list[Tensor]]:
    """The process's tensors, under the `id` of their storage."""
    waiting, seen, found = live(Tensor, known), set(), defaultdict(list)
    with torch._C.DisableTorchFunction():
        while waiting:
            tensor = waiting.pop()
            if id(tensor) in seen or not has_storage(tensor):
                continue
            seen.add(id(tensor))
            found[id(tensor.untyped_storage())].append(tensor)
            # These two may exist in C++ alone.
            related = (tensor._base, tensor.grad if tensor.is_leaf else None)
            waiting += [each for each in related if each is not None]
    return found


def has_storage(tensor: Tensor) -> bool:
    """False for a sparse or lazy tensor, and for a class that only wraps other tensors."""
    if torch.nn.parameter.is_lazy(tensor):
        return False
    with torch._C.DisableTorchFunction():
        plain = type(tensor).__torch_dispatch__ is Tensor.__torch_dispatch__
        return plain and torch._C._has_storage(tensor) and not tensor.is_nested


def version_of(tensor: Tensor) -> int:
    """A count of writes, which a tensor shares with its views, and keeps when its data moves."""
    return tensor._version


def _with_subclasses(kind: type[Any]) -> Iterator[type[Any]]:
    yield kind
    for each in type.__subclasses__(kind):
        yield from _with_subclasses(each)
