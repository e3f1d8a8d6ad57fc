"""Keep a result that is consumed later from meaning something else than it did at the call."""

from collections.abc import Iterator
from typing import TypeVar

from pgkit.errors import ConfigError

T = TypeVar("T")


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
