"""Whether boxes tile a tensor. Pure arithmetic."""

import itertools
import math
from collections import Counter
from collections.abc import Iterable

from pgkit.tensors.box import Box


def tiling_fault(shape: tuple[int, ...], boxes: Iterable[Box]) -> str | None:
    """`None` if each element of `shape` is in exactly one box; else a clause naming one that isn't.

    A box is a signed sum of the orthants at its corners, so boxes tile the tensor exactly when
    all corners cancel but the origin. That takes time linear in the number of boxes.
    """
    corners: Counter[tuple[int, ...]] = Counter()
    for box in boxes:
        if not _inside(box, shape):
            return f"the part of shape {box.shape} at {box.offset} lies outside {shape}"
        if not box.numel:
            continue
        edges = [
            (start, start + length) if start + length < size else (start,)
            for start, length, size in zip(box.offset, box.shape, shape, strict=True)
        ]
        signs = itertools.product(*((1, -1)[: len(edge)] for edge in edges))
        for corner, sign in zip(itertools.product(*edges), signs, strict=True):
            corners[corner] += math.prod(sign)
    if math.prod(shape):
        corners[(0,) * len(shape)] -= 1
    first = min((corner for corner, excess in corners.items() if excess), default=None)
    if first is None:
        return None
    count = corners[first] + 1
    return f"element {first} is in {f'{count} parts' if count else 'no part'}"


def _inside(box: Box, shape: tuple[int, ...]) -> bool:
    return len(box.offset) == len(box.shape) == len(shape) and all(
        0 <= start <= start + length <= size
        for start, length, size in zip(box.offset, box.shape, shape, strict=True)
    )
