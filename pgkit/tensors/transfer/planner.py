"""Who sends what to whom. Pure.

A rank plans only the pieces that it holds or needs. The two ends of a transfer never compare notes:
they get the same answer from the same arithmetic.
"""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator

import attrs

from pgkit.errors import ConfigError, did_you_mean
from pgkit.tensors.box import Box
from pgkit.tensors.coverage import tiling_fault
from pgkit.tensors.transfer.holdings import Block, Holdings, Ranks
from pgkit.tensors.transfer.streams import Piece, Segment, Stream


@attrs.frozen
class Route:
    """All that one set of target replicas needs from one set of source replicas.

    Attributes:
        senders: The ranks that hold the stream.
        receivers: The ranks that need it and do not hold it.
        keepers: The ranks that need it and hold it.
    """

    senders: Ranks
    receivers: Ranks
    keepers: frozenset[int]
    stream: Stream

    def shares(self) -> Iterator[tuple[int, int, int, int]]:
        """`(sender, receiver, first byte, end byte)` of each transfer.

        The receivers' copies of the stream are laid end to end, and each sender takes an equal run.
        So all senders send the same amount, and there are fewer transfers than ranks.
        """
        senders, receivers = len(self.senders), len(self.receivers)
        at, end = 0, senders * receivers  # a copy is `senders` steps long, and a run `receivers`
        while at < end:
            copy, run = at // senders, at // receivers
            then = min((copy + 1) * senders, (run + 1) * receivers)
            start, stop = (
                self.stream.snap((step - copy * senders) * self.stream.nbytes // senders)
                for step in (at, then)
            )
            if start < stop:
                yield self.senders[run], self.receivers[copy], start, stop
            at = then


@attrs.frozen
class RankPlan:
    """One rank's part. `zeros` are rows of padding that the source does not have."""

    sends: dict[int, Stream]
    receives: dict[int, Stream]
    copies: tuple[Piece, ...]
    zeros: tuple[tuple[Block, Box], ...]

    @property
    def sent_bytes(self) -> int:
        return sum(stream.nbytes for stream in self.sends.values())

    @property
    def received_bytes(self) -> int:
        return sum(stream.nbytes for stream in self.receives.values())


def plan_rank(
    rank: int,
    held: Collection[Block],
    needed: Collection[Block],
    source: Holdings,
    target: Holdings,
    one_vocabulary: bool = True,
) -> RankPlan:
    """The plan of the rank that has `held` of the source and `needed` of the target.

    Raises:
        ConfigError: Some element of `needed` would not be written exactly once.
    """
    pieces = {piece for block in needed for piece in pieces_of(block, source, one_vocabulary)}
    pieces |= {
        Piece(block, wanted, box)
        for block in held
        for wanted, box in target.overlapping(block.key, block.box)
    }
    sends: dict[int, list[Segment]] = defaultdict(list)
    receives: dict[int, list[Segment]] = defaultdict(list)
    copies: list[Piece] = []
    for route in routes(pieces, source, target):
        if rank in route.keepers:
            copies += (segment.piece for segment in route.stream.segments)
        for sender, receiver, start, stop in route.shares():
            if sender == rank:
                sends[receiver] += route.stream.between(start, stop)
            elif receiver == rank:
                receives[sender] += route.stream.between(start, stop)
    return RankPlan(
        {peer: Stream.of(sends[peer]) for peer in sorted(sends)},
        {peer: Stream.of(receives[peer]) for peer in sorted(receives)},
        tuple(copies),
        tuple((block, box) for block in needed if (box := _padding(block, source))),
    )


def routes(pieces: Iterable[Piece], source: Holdings, target: Holdings) -> Iterator[Route]:
    """Sort pieces into routes, in an order that is the same on every rank."""
    between: dict[tuple[int, int], list[Piece]] = defaultdict(list)
    for piece in pieces:
        ends = source.replica_set_of[piece.source], target.replica_set_of[piece.target]
        between[ends].append(piece)
    for (holding, needing), shared in sorted(between.items()):
        senders, needers = source.replica_sets[holding], target.replica_sets[needing]
        keepers = frozenset(senders).intersection(needers)
        receivers = tuple(rank for rank in needers if rank not in keepers)
        shared.sort(key=lambda piece: (piece.target.place, piece.source.place))
        stream = Stream.of(Segment(piece, 0, piece.box.numel) for piece in shared)
        yield Route(senders, receivers, keepers, stream)


def pieces_of(block: Block, source: Holdings, one_vocabulary: bool = True) -> list[Piece]:
    """The pieces of the source that fill a target block, proven to do so exactly once.

    Args:
        one_vocabulary: Whether the rows by which two padded tensors differ are known to be padding.
    """
    _check_shape(block, source, one_vocabulary)
    pieces = [Piece(held, block, box) for held, box in source.overlapping(block.key, block.box)]
    boxes = [piece.box for piece in pieces]
    if padding := _padding(block, source):
        boxes.append(padding)
    if boxes == [block.box]:
        return pieces
    if fault := tiling_fault(block.box.shape, (box.within(block.box.offset) for box in boxes)):
        raise ConfigError(
            f"The source does not hold {block.key} exactly once. Counting from {block.box.offset}, "
            f"{fault}. Pass all the source's chunks on each of its ranks."
        )
    return pieces


def _check_shape(block: Block, source: Holdings, one_vocabulary: bool) -> None:
    key, wanted = block.key, block.global_shape
    if key not in source.shapes:
        raise ConfigError(
            f"The target has {key}, and the source does not.{did_you_mean(key, source.shapes)} "
            "Build both from the same model config."
        )
    held, *others = sorted(source.shapes[key])
    if others:
        raise ConfigError(
            f"{key} has shape {held} on some of the source's ranks and {others[0]} on others. "
            "Build the same model on all of them."
        )
    if held == wanted:
        return
    problem = f"{key} has shape {held} in the source and {wanted} in the target."
    both_padded = block.padded and key in source.padded_keys
    if not both_padded or len(held) != len(wanted) or held[1:] != wanted[1:]:
        raise ConfigError(f"{problem} Build both from the same model config.")
    if not one_vocabulary:
        raise ConfigError(
            f"{problem} Build both with one vocabulary or, if the extra rows are padding, pass "
            "the real size as vocab_size=."
        )


def _padding(block: Block, source: Holdings) -> Box | None:
    """The rows of a target block that lie past the end of the source's tensor."""
    (held,) = source.shapes[block.key]
    if held == block.global_shape:
        return None
    return block.box.intersect(Box((held[0], *[0] * len(held[1:])), block.global_shape))
