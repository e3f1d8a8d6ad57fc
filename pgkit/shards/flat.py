"""A run of a tensor's flattened elements, as boxes. Pure arithmetic."""

import math

from pgkit.shards.box import Box


def boxes_of_range(shape: tuple[int, ...], start: int, stop: int) -> list[Box]:
    """The boxes, in order, that hold row-major elements `start` to `stop`. Each is one run."""
    if start >= stop:
        return []
    if not shape:
        return [Box((), ())]
    rest = shape[1:]
    row = math.prod(rest)

    def within(index: int) -> list[Box]:
        parts = boxes_of_range(rest, max(start - index * row, 0), min(stop - index * row, row))
        return [Box((index, *part.offset), (1, *part.shape)) for part in parts]

    first, last = -(-start // row), stop // row  # the whole rows
    if first > last:
        return within(last)
    middle = [Box((first, *(0,) * len(rest)), (last - first, *rest))] if first < last else []
    return [*(within(first - 1) if start % row else []), *middle, *within(last)]
