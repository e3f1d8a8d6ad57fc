"""Parts of tensors laid end to end as bytes, to be cut anywhere. Pure."""

import bisect
import itertools
from collections.abc import Iterable

import attrs

from pgkit.tensors.box import Box
from pgkit.tensors.transfer.holdings import Block

ALIGNMENT = 16  # bytes: a whole number of elements of any dtype, and what NCCL copies fastest


@attrs.frozen
class Piece:
    """The elements that a source block and a target block share."""

    source: Block
    target: Block
    box: Box

    @property
    def wire(self) -> Block:
        """The end whose dtype travels: the narrower, so that the cast costs no bytes."""
        return self.target if self.target.itemsize < self.source.itemsize else self.source


@attrs.frozen
class Segment:
    """Elements `start` to `stop` of a piece, in row-major order."""

    piece: Piece
    start: int
    stop: int

    @property
    def nbytes(self) -> int:
        return (self.stop - self.start) * self.piece.wire.itemsize


@attrs.frozen
class Stream:
    """Segments end to end. `starts` has each one's first byte, then the length of them all."""

    segments: tuple[Segment, ...]
    starts: tuple[int, ...]

    @classmethod
    def of(cls, segments: Iterable[Segment]) -> "Stream":
        segments = tuple(segments)
        return cls(segments, (0, *itertools.accumulate(s.nbytes for s in segments)))

    @property
    def nbytes(self) -> int:
        return self.starts[-1]

    def snap(self, position: int) -> int:
        """The nearest place for a cut at or before `position`."""
        start = self.starts[bisect.bisect_right(self.starts, position) - 1]
        return position - (position - start) % ALIGNMENT

    def between(self, start: int, stop: int) -> list[Segment]:
        """What lies between two cuts."""
        found = []
        while start < stop:
            index = bisect.bisect_right(self.starts, start) - 1
            whole, origin = self.segments[index], self.starts[index]
            end = min(stop, self.starts[index + 1])
            first, last = ((at - origin) // whole.piece.wire.itemsize for at in (start, end))
            found.append(Segment(whole.piece, whole.start + first, whole.start + last))
            start = end
        return found
