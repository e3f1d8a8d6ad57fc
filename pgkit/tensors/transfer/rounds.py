"""Cut a rank's transfers into rounds that each fit a bucket. Pure.

All ranks have the same number of rounds, and round k carries the k-th part of every stream. So each
send meets its receive in the same round, whatever order a backend runs a round's messages in.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping

import attrs

from pgkit.errors import ConfigError
from pgkit.tensors.transfer.planner import RankPlan
from pgkit.tensors.transfer.streams import ALIGNMENT, Segment, Stream

BUCKETS = 2  # one travels while the other is unpacked and packed again
DEFAULT_BUCKET_BYTES = 256 * 2**20
_ALONE_BYTES = 2**17  # a segment this long gains more by not being packed than a message costs


@attrs.frozen
class Message:
    """Segments of one dtype that travel together."""

    peer: int
    outgoing: bool
    segments: tuple[Segment, ...]

    @property
    def nbytes(self) -> int:
        return sum(segment.nbytes for segment in self.segments)


@attrs.frozen
class RoundCuts:
    """How many rounds there are. Streams are cut at multiples of `grain` bytes."""

    rounds: int
    grain: int

    @classmethod
    def of(cls, bucket_bytes: int, most_bytes: int, most_streams: int) -> "RoundCuts":
        """From the most bytes that any rank sends and receives, and the most streams of any."""
        if most_bytes <= bucket_bytes:
            return cls(1 if most_bytes else 0, ALIGNMENT)
        grain = bucket_bytes // (8 * most_streams * ALIGNMENT) * ALIGNMENT
        if not grain:
            raise ConfigError(
                f"bucket_bytes={bucket_bytes} is too small for a rank with {most_streams} "
                f"transfers. Give {8 * most_streams * ALIGNMENT} or more."
            )
        room = bucket_bytes - most_streams * (grain + ALIGNMENT)  # each cut may fall short by this
        return cls(-(-most_bytes // room), grain)

    def part(self, stream: Stream, number: int) -> list[Segment]:
        return stream.between(self._cut(stream, number), self._cut(stream, number + 1))

    def _cut(self, stream: Stream, number: int) -> int:
        if number == self.rounds:
            return stream.nbytes
        return stream.snap(stream.nbytes * number // self.rounds // self.grain * self.grain)


def rounds_of(plan: RankPlan, cuts: RoundCuts) -> list[list[Message]]:
    """This rank's rounds that are not empty. Receives come first, so a sender finds them posted."""
    rounds = (
        [*_messages(plan.receives, False, cuts, number), *_messages(plan.sends, True, cuts, number)]
        for number in range(cuts.rounds)
    )
    return [messages for messages in rounds if messages]


def _messages(
    streams: Mapping[int, Stream], outgoing: bool, cuts: RoundCuts, number: int
) -> Iterator[Message]:
    for peer, stream in streams.items():
        short: dict[str, list[Segment]] = defaultdict(list)
        for segment in cuts.part(stream, number):
            if segment.nbytes >= _ALONE_BYTES:
                yield Message(peer, outgoing, (segment,))
            else:
                short[segment.piece.wire.dtype].append(segment)
        for segments in short.values():
            yield Message(peer, outgoing, tuple(segments))
