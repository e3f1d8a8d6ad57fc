"""A run of a tensor's flattened elements, as boxes. Pure arithmetic."""

import math

from pgkit.tensors.box import Box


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


def split_box(box: Box, max_numel: int) -> list[Box]:
    """`box` in row-major runs of at most `max_numel` elements."""
    if box.numel <= max_numel:
        return [box]
    axis = next(axis for axis, length in enumerate(box.shape) if length > 1)
    start, rows = box.offset[axis], box.shape[axis]
    step = max(1, max_numel // (box.numel // rows))
    runs = (box.along(axis, start + row, min(step, rows - row)) for row in range(0, rows, step))
    return [chunk for run in runs for chunk in split_box(run, max_numel)]
