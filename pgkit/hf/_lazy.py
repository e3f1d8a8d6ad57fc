"""Keep a result that is consumed later from meaning something else than it did at the call."""

from collections.abc import Iterator
from typing import Self, TypeVar

import attrs
import torch
from torch import Tensor

from pgkit._errors import ConfigError

T = TypeVar("T")
_WORDS = (torch.int64, torch.int32, torch.int16, torch.uint8)


@attrs.frozen(eq=False)
class Checksums:
    """Of tensors' bits. torch's version counters miss what optimizers and collectives write."""

    tensors: list[Tensor]
    sums: list[Tensor]

    @classmethod
    def of(cls, tensors: list[Tensor]) -> Self:
        return cls(tensors, list(map(_checksum, tensors)))

    def require_same(self) -> None:
        if self.tensors and not torch.stack(self.sums).equal(
            torch.stack(self.of(self.tensors).sums)
        ):
            raise ConfigError(
                "The weights have changed since iter_weights was called. Iterate to the end before "
                "the next step or load, or call it again."
            )


def _checksum(tensor: Tensor) -> Tensor:
    """A sum of the widest words that fit, in their own dtype, so that it copies nothing."""
    flat = tensor.detach().reshape(-1)
    start = flat.storage_offset() * flat.itemsize
    word = next(w for w in _WORDS if not (start % w.itemsize or flat.nbytes % w.itemsize))
    return flat.view(word).sum(dtype=word).long()


class OnePass(Iterator[T]):
    """An iterator that refuses a second pass, where a generator would seem to be empty.

    One that is taken in slices is asked for an iterator many times, and ends as any other does.
    """

    def __init__(self, items: Iterator[T]) -> None:
        self._passes, self._ended = 0, False
        self._items = self._until_end(items)

    def _until_end(self, items: Iterator[T]) -> Iterator[T]:
        yield from items
        self._ended = True

    def __iter__(self) -> Iterator[T]:
        if self._ended and self._passes <= 1:
            raise ConfigError("These weights have been iterated over. Call iter_weights again.")
        self._passes += 1
        return self._items

    def __next__(self) -> T:
        return next(self._items)
