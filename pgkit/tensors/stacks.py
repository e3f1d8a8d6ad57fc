"""Tensors that stack layers and experts, some of which may lack the weight. Pure arithmetic."""

import itertools
import re
from collections import defaultdict
from collections.abc import Iterator

from pgkit.tensors.box import Box

_STACK = re.compile(r"(?:^|\.)(\w*)\.?\blayers\.")


class Stacks:
    """Which layers, and which experts of each, a model has any weight of.

    A weight may be absent from such a layer. A layer with no weight at all was left out by mistake,
    unless the tensors are only `part` of the model.
    """

    def __init__(self, *, part: bool = False) -> None:
        self._part = part
        self._held: dict[tuple[str, tuple[int, ...], tuple[int, ...]], set[int]] = defaultdict(set)

    def add(self, key: str, counts: tuple[int, ...], index: tuple[int, ...]) -> None:
        """`counts` is the length of each stacked axis of `key`, and `index` a place along them."""
        if stack := _STACK.search(key):
            for axis, at in enumerate(index):
                self._held[stack[1], counts[: axis + 1], index[:axis]].add(at)

    def has(self, key: str, counts: tuple[int, ...], index: tuple[int, ...]) -> bool:
        """Whether the layer is there and, if it has any experts, that expert."""
        if not index or not (stack := _STACK.search(key)):
            return False
        for axis, at in enumerate(() if self._part else index):
            held = self._held.get((stack[1], counts[: axis + 1], index[:axis]))
            if held is None or at not in held:
                return held is None and axis > 0
        return True

    def gaps(
        self, key: str, shape: tuple[int, ...], stacked: int, boxes: list[Box]
    ) -> Iterator[Box]:
        """The layers or experts that are in the model, and have none of these boxes of `key`."""
        filled, counts, rest = {b.offset[:stacked] for b in boxes}, shape[:stacked], shape[stacked:]
        for index in itertools.product(*map(range, counts)):
            if index not in filled and self.has(key, counts, index):
                yield Box((*index, *(0 for _ in rest)), (*(1 for _ in index), *rest))
