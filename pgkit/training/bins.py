"""Deal samples out to replicas and microbatches, by their lengths alone."""

import bisect
import heapq
import itertools
from collections.abc import Sequence

Bins = list[list[int]]  # of the samples' indices


def plan(lengths: Sequence[int], budget: int, replicas: int, multiple: int = 1) -> list[Bins]:
    """Each replica's microbatches: few, even, and of one number wherever there are samples enough.

    Args:
        lengths: Each is from 1 to `budget`.
        budget: The most tokens in a microbatch.
        replicas: How many there are.
        multiple: What a replica's number of microbatches should be a multiple of.
    """

    def rounded(count: int) -> int:
        return -(-count // multiple) * multiple

    longest_first = sorted(range(len(lengths)), key=lengths.__getitem__, reverse=True)
    shares = _spread(longest_first, lengths, replicas)
    tight = [_fill(share, lengths, budget) for share in shares]
    count = rounded(max(map(len, tight)))
    fewest = rounded(-(-sum(lengths) // (budget * replicas)))
    idles = min(map(len, shares)) < count
    if replicas > 1 and (count > fewest or idles):
        # Even shares can cost a microbatch, or leave a replica too few samples for its own.
        whole = _fill(longest_first, lengths, budget)
        if (pooled := rounded(-(-len(whole) // replicas))) < count or idles:
            bins = _recut(whole, longest_first, lengths, budget, pooled * replicas)
            return _dealt(bins, lengths, replicas, pooled)
    pairs = zip(tight, shares, strict=True)
    return [_recut(bins, share, lengths, budget, count) for bins, share in pairs]


def _spread(longest_first: list[int], lengths: Sequence[int], count: int) -> Bins:
    """Each sample goes to whichever of `count` bins is lightest."""
    if count == 1:
        return [longest_first]
    bins: Bins = [[] for _ in range(count)]
    heap = list(range(count))  # tokens * count + number, since ints compare fastest
    for sample in longest_first:
        bins[heap[0] % count].append(sample)
        heapq.heapreplace(heap, heap[0] + lengths[sample] * count)
    return bins


def _fill(longest_first: list[int], lengths: Sequence[int], budget: int) -> Bins:
    """Each sample goes to the fullest bin that has room for it."""
    bins: Bins = []
    scale = len(longest_first)
    rooms: list[int] = []  # room * scale + number, in order
    for length, equals in itertools.groupby(longest_first, lengths.__getitem__):
        needed = length * scale
        for sample in equals:
            if (at := bisect.bisect_left(rooms, needed)) < len(rooms):
                room = rooms.pop(at)
            else:
                room = budget * scale + len(bins)
                bins.append([])
            # It stays the fullest bin with room, so it takes as many of this length as fit.
            taken = [sample, *itertools.islice(equals, room // needed - 1)]  # noqa: B031
            bins[room % scale] += taken
            if (room := room - needed * len(taken)) >= scale:
                bisect.insort(rooms, room)
    return bins


def _tokens(samples: list[int], lengths: Sequence[int]) -> int:
    return sum(map(lengths.__getitem__, samples))


def _recut(
    tight: Bins, longest_first: list[int], lengths: Sequence[int], budget: int, count: int
) -> Bins:
    """The samples of `tight` in `count` bins, or one each if there are fewer."""
    even = _spread(longest_first, lengths, min(count, len(longest_first)))
    if all(_tokens(each, lengths) <= budget for each in even):
        return even
    heap = [(len(each) < 2, -_tokens(each, lengths), each) for each in tight]
    heapq.heapify(heap)
    while len(heap) < len(even):
        for half in _spread(heapq.heappop(heap)[2], lengths, 2):
            heapq.heappush(heap, (len(half) < 2, -_tokens(half, lengths), half))
    return [each for _, _, each in sorted(heap)]


def _dealt(bins: Bins, lengths: Sequence[int], replicas: int, most: int) -> list[Bins]:
    """In each of `most` rounds, the heaviest bin left goes to the lightest replica."""
    waiting = sorted(bins, key=lambda each: -_tokens(each, lengths))
    hands: list[Bins] = [[] for _ in range(replicas)]
    loads = [0] * replicas
    for start in range(0, most * replicas, replicas):
        order = sorted(range(replicas), key=loads.__getitem__)
        for replica, each in zip(order, waiting[start : start + replicas], strict=False):
            hands[replica].append(each)
            loads[replica] += _tokens(each, lengths)
    return hands
