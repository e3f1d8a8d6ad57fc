"""A rectangular part of a tensor. Pure arithmetic."""

import math
from collections.abc import Sequence

import attrs


@attrs.frozen(order=True)
class Box:
    """The elements from `offset` to `offset + shape` of a whole tensor."""

    offset: tuple[int, ...]
    shape: tuple[int, ...]

    @classmethod
    def whole(cls, shape: tuple[int, ...]) -> "Box":
        return cls((0,) * len(shape), tuple(shape))

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    def intersect(self, other: "Box") -> "Box | None":
        """The elements in both, or `None` if there are none."""
        offset, shape = [], []
        for a, length_a, b, length_b in zip(
            self.offset, self.shape, other.offset, other.shape, strict=True
        ):
            start, stop = max(a, b), min(a + length_a, b + length_b)
            if start >= stop:
                return None
            offset.append(start)
            shape.append(stop - start)
        return Box(tuple(offset), tuple(shape))

    def within(self, origin: Sequence[int]) -> "Box":
        """The same elements, counted from `origin`."""
        return Box(tuple(a - b for a, b in zip(self.offset, origin, strict=True)), self.shape)

    def along(self, axis: int, start: int, length: int) -> "Box":
        """The same box, with another span of one axis."""
        offset, shape = list(self.offset), list(self.shape)
        offset[axis], shape[axis] = start, length
        return Box(tuple(offset), tuple(shape))

    @property
    def slices(self) -> tuple[slice, ...]:
        """The index of this box in the whole tensor."""
        return self.slices_in(Box.whole(self.shape))

    def slices_in(self, outer: "Box") -> tuple[slice, ...]:
        """The index of this box in a tensor that holds `outer`."""
        return tuple(
            slice(start - origin, start - origin + length)
            for start, length, origin in zip(self.offset, self.shape, outer.offset, strict=True)
        )
