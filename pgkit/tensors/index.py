"""Which of many boxes overlap another. Pure arithmetic."""

import bisect
import itertools
from collections import defaultdict
from collections.abc import Iterator, Sequence

from pgkit.tensors.box import Box


class BoxIndex:
    """Boxes of one tensor, in a tree with a level for each axis. Each level is bisected."""

    def __init__(self, boxes: Sequence[Box]) -> None:
        self.boxes = boxes
        self._root = _Node(boxes, [number for number, box in enumerate(boxes) if box.numel], 0)

    def overlapping(self, box: Box) -> Iterator[tuple[int, Box]]:
        """The number of each box that has elements of `box`, and those elements."""
        nodes = [self._root]
        for start, length in zip(box.offset, box.shape, strict=True):
            nodes = [branch for node in nodes for branch in node.crossing(start, start + length)]
        for number in (number for node in nodes for number in node.numbers):
            if shared := self.boxes[number].intersect(box):
                yield number, shared


class _Node:
    """The boxes that agree on every axis before `axis`, with a branch for each span of that one."""

    def __init__(self, boxes: Sequence[Box], numbers: list[int], axis: int) -> None:
        self.numbers = numbers
        by_span: dict[tuple[int, int], list[int]] = defaultdict(list)
        for number in numbers:
            box = boxes[number]
            if axis < len(box.shape):
                by_span[box.offset[axis], box.offset[axis] + box.shape[axis]].append(number)
        self._spans = sorted(by_span)
        self._reach = list(itertools.accumulate((stop for _, stop in self._spans), max))
        self._branches = [_Node(boxes, by_span[span], axis + 1) for span in self._spans]

    def crossing(self, start: int, stop: int) -> list["_Node"]:
        first = bisect.bisect_right(self._reach, start)
        last = bisect.bisect_left(self._spans, (stop,))
        return [self._branches[at] for at in range(first, last) if self._spans[at][1] > start]
