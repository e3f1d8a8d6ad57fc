"""Which of an encoder's ranks takes each item, and which rows go where. Pure."""

import bisect
import heapq
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

_MOST_TRADES = 8  # for each rank


class ItemSpec(NamedTuple):
    """What every rank knows of an item.

    Attributes:
        media: Which of its encoder's `Media` it is of.
        tensors: The shape and dtype of each.
        sample: How errors name the sample that it is in.
    """

    media: int
    rows: int
    cost: float
    tensors: tuple[tuple[tuple[int, ...], Any], ...]
    sample: str


class ItemRows(NamedTuple):
    """Some rows of one of a replica's items."""

    item: int
    start: int
    stop: int


class Demand(NamedTuple):
    """What one of the language model's ranks has for an encoder, and wants of it.

    Attributes:
        items: All that its replica has.
        runs: The rows at whose placeholders it works, in order.
        outputs: Which of the encoder's outputs its layers take.
        returns: Whether it sends the gradients back. Of ranks that have the same ones, one does.
    """

    replica: int
    items: list[ItemSpec]
    runs: list[ItemRows]
    outputs: tuple[int, ...]
    returns: bool


class Job(NamedTuple):
    """An item: which of its replica's, which rank sends it, and which encodes it."""

    spec: ItemSpec
    replica: int
    item: int
    source: int
    encoder: int


class RowLink(NamedTuple):
    """Rows that cross between two ranks: where they lie among the encoder's, and the taker's."""

    given: list[range]
    taken: list[range]


def spread(costs: Sequence[float], ranks: int) -> list[int]:
    """For each item, a rank, so that the busiest has little to do.

    The dearest item goes to the idlest rank first. That alone may be a third above the best, so
    the busiest rank then trades items for as long as that helps it.
    """
    hands: list[list[tuple[float, int]]] = [[] for _ in range(ranks)]
    heap = [(0.0, rank) for rank in range(ranks)]
    for item in sorted(range(len(costs)), key=lambda item: -costs[item]):
        load, rank = heap[0]
        bisect.insort(hands[rank], (costs[item], item))
        heapq.heapreplace(heap, (load + costs[item], rank))
    loads = [sum(cost for cost, _ in hand) for hand in hands]
    for _ in range(_MOST_TRADES * ranks):
        if not _trade(hands, loads):
            break
    rank_of = {item: rank for rank, hand in enumerate(hands) for _, item in hand}
    return [rank_of[item] for item in range(len(costs))]


def _trade(hands: list[list[tuple[float, int]]], loads: list[float]) -> bool:
    """The busiest gives an item to the idlest rank that can help, for a cheaper one or none."""
    by_load = sorted(range(len(loads)), key=loads.__getitem__)
    busiest = by_load.pop()
    if loads[busiest] * len(loads) <= 1.01 * sum(loads):
        return False
    for other in by_load:
        gap, offered = loads[busiest] - loads[other], [(0.0, -1), *hands[other]]
        trades = [
            (abs(gap - 2 * (given[0] - taken[0])), given, taken)
            for given in hands[busiest]
            for at in [bisect.bisect(offered, (given[0] - gap / 2,))]
            for taken in offered[max(at - 1, 0) : at + 1]
        ]
        left, given, taken = min(trades)
        if left < gap:
            for source, target, item in ((busiest, other, given), (other, busiest, taken)):
                if item[1] >= 0:
                    hands[source].remove(item)
                    bisect.insort(hands[target], item)
                    loads[source] -= item[0]
                    loads[target] += item[0]
            return True
    return False


def plan_jobs(demands: Mapping[int, Demand], encoders: Sequence[int]) -> list[Job]:
    """All of a call's items, in the order in which each encoder rank lays out their rows.

    Args:
        demands: By the language model's ranks.
        encoders: The encoder's ranks.
    """
    holders: dict[int, list[int]] = {}
    for rank in sorted(demands):
        holders.setdefault(demands[rank].replica, []).append(rank)
    items = [
        (spec, replica, number)
        for replica, ranks in sorted(holders.items())
        for number, spec in enumerate(demands[ranks[0]].items)
    ]
    items.sort(key=lambda item: item[0].media)
    jobs = []
    chosen = spread([spec.cost for spec, *_ in items], len(encoders))
    for (spec, replica, number), place in zip(items, chosen, strict=True):
        encoder, ranks = encoders[place], holders[replica]
        source = encoder if encoder in ranks else ranks[number % len(ranks)]
        jobs.append(Job(spec, replica, number, source, encoder))
    return jobs


def plan_links(
    jobs: Sequence[Job], demands: Mapping[int, Demand], rank: int
) -> dict[tuple[int, int], RowLink]:
    """Those that `rank` is an end of, by the encoder's rank and the language model's."""
    filled: dict[int, int] = {}
    places = {}
    for job in jobs:
        places[job.replica, job.item] = job.encoder, filled.get(job.encoder, 0)
        filled[job.encoder] = filled.get(job.encoder, 0) + job.spec.rows
    links: dict[tuple[int, int], RowLink] = {}
    for taker, demand in demands.items():
        at = 0
        for item, start, stop in demand.runs:
            encoder, first = places[demand.replica, item]
            if rank in (encoder, taker):
                link = links.setdefault((encoder, taker), RowLink([], []))
                link.given.append(range(first + start, first + stop))
                link.taken.append(range(at, at + stop - start))
            at += stop - start
    return links
