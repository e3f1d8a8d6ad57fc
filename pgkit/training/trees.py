"""Deal samples out to replicas and microbatches, where a shared token counts once."""

import bisect
import itertools
from collections.abc import Sequence

import attrs

from pgkit.training.bins import Bins, plan
from pgkit.training.sharing.prefixes import Key, common_length, in_tree_order

_WORTHWHILE = 100  # sharing must save one token in so many
_SHORT_ROOT = 32  # a root is only a common opening if its samples have so many times its tokens
_MOST_LOSS = 1.25  # how much longer whole trees may take than samples that share nothing
_PASS_COST = 16  # a further microbatch is worth one part in so many of the budget


def plan_trees(
    keys: Sequence[Key],
    bundles: Sequence[Sequence[int]],
    budget: int,
    replicas: int,
    multiple: int = 1,
) -> list[Bins] | None:
    """As `plan`, or `None` if there is too little to share.

    Args:
        keys: Each sample's. The samples of a bundle fit the budget together.
        bundles: The samples that must be in one microbatch, or nothing if each is free.
        budget: The most tokens in a microbatch.
        replicas: How many there are.
        multiple: What a replica's number of microbatches should be a multiple of.
    """
    bundles = bundles or list(zip(range(len(keys))))
    forest = _Forest.of(keys, bundles)
    tokens, work = sum(max(len(key), 1) for key in keys), forest.cost(0, len(bundles))
    if (tokens - work) * _WORTHWHILE < max(tokens, 1):
        unshared = (sum(max(len(keys[number]), 1) for number in bundle) for bundle in bundles)
        if max(unshared, default=0) <= budget:
            return None
    share = -(-work // replicas)
    cuts = forest.cuts(budget, share)
    candidates = [forest.grown(cuts, min(budget, share))]
    if any(forest.common[cut] for cut in cuts[:-1]):
        candidates.append(forest.even(cuts, budget, replicas * multiple))
    plans = [forest.dealt(each, budget, replicas, multiple) for each in candidates]
    best = min(plans, key=lambda hands: forest.duration(hands, budget))
    if forest.busiest(best) > _MOST_LOSS * max(tokens / replicas, *map(len, keys)):
        anywhere = forest.even(list(range(len(bundles) + 1)), budget, replicas * multiple)
        best = min(best, forest.dealt(anywhere, budget, replicas, multiple), key=forest.busiest)

    def samples_in(row: list[int]) -> list[int]:
        numbers = sorted(forest.order[at] for at in row)
        return [sample for number in numbers for sample in bundles[number]]

    return [list(map(samples_in, hand)) for hand in best]


def shared_size(keys: Sequence[Key]) -> int:
    """How many tokens these samples are, with a shared one counted once."""
    return sum(max(len(key), 1) for key in keys) - sum(in_tree_order(keys)[1])


@attrs.frozen
class _Forest:
    """The bundles in an order in which every subtree is a range. Cuts are places in that order.

    Attributes:
        order: Each one's number.
        common: How many tokens it shares with the one before.
        whole: For each place, the tokens before it, without sharing between bundles.
        shared: The same, with it.
    """

    order: list[int]
    common: list[int]
    whole: list[int]
    shared: list[int]

    @classmethod
    def of(cls, keys: Sequence[Key], bundles: Sequence[Sequence[int]]) -> "_Forest":
        """A bundle shares with others only what all of its own samples begin with."""
        roots, sizes = [], []
        for first, *others in bundles:
            root, size = keys[first], max(len(keys[first]), 1)
            if others:
                size = shared_size([root, *(keys[number] for number in others)])
                root = root[: min(common_length(root, keys[number]) for number in others)]
            roots.append(root)
            sizes.append(size)
        order, common = in_tree_order(roots)
        sizes = [sizes[number] for number in order]
        added = (size - length for size, length in zip(sizes, common, strict=True))
        return cls(
            order, common, [0, *itertools.accumulate(sizes)], [0, *itertools.accumulate(added)]
        )

    def cost(self, start: int, stop: int) -> int:
        return self.shared[stop] - self.shared[start] + self.common[start] if start < stop else 0

    def cuts(self, budget: int, share: int) -> list[int]:
        """The bounds of the largest subtrees that stay whole.

        One that fits the budget does, unless it is over a replica's share and has a short root.
        """
        count, cuts = len(self.order), [0]
        starts = _nearest_less(self.common, range(count), 0)
        stops = _nearest_less(self.common, range(count - 1, -1, -1), count)
        for at, root in enumerate(self.common[1:], 1):
            cost = self.cost(starts[at], stops[at])
            is_short = root * _SHORT_ROOT <= self.whole[stops[at]] - self.whole[starts[at]]
            adds_tokens = self.shared[at + 1] > self.shared[at]
            if adds_tokens and (not root or cost > budget or (cost > share and is_short)):
                cuts.append(at)
        return [*cuts, count]

    def grown(self, cuts: list[int], most: int) -> list[int]:
        """Join neighbours while they fit, beginning with those that have most in common."""
        before = dict(zip(cuts[1:], cuts, strict=False))
        after = dict(itertools.pairwise(cuts))
        for cut in sorted(cuts[1:-1], key=self.common.__getitem__, reverse=True):
            start, stop = before[cut], after[cut]
            if self.cost(start, stop) <= min(most, self.common[cut] * _SHORT_ROOT):
                after[start], before[stop] = stop, start
                del after[cut]
        return [*after, cuts[-1]]

    def even(self, cuts: list[int], budget: int, multiple: int) -> list[int]:
        """Ranges of nearly one cost, and as few as can be in whole rounds of `multiple`."""
        ends = [self.shared[cut] for cut in cuts]

        def filled(most: int) -> list[int]:
            chosen = [0]
            while (at := chosen[-1]) < len(cuts) - 1:
                reach = ends[at] - self.common[cuts[at]] + most
                chosen.append(max(bisect.bisect_right(ends, reach) - 1, at + 1))
            return [cuts[at] for at in chosen]

        count = -(-(len(filled(budget)) - 1) // multiple) * multiple
        least = bisect.bisect_left(range(budget), True, key=lambda n: len(filled(n)) - 1 <= count)
        return filled(least)

    def dealt(self, cuts: list[int], budget: int, replicas: int, multiple: int) -> list[Bins]:
        """Each replica's microbatches, as places."""
        ranges = list(itertools.starmap(range, itertools.pairwise(cuts)))
        costs = [self.cost(each.start, each.stop) for each in ranges]
        return [
            [[at for number in sorted(row) for at in ranges[number]] for row in hand]
            for hand in plan(costs, budget, replicas, multiple)
        ]

    def duration(self, hands: list[Bins], budget: int) -> int:
        return self.busiest(hands) + max(map(len, hands)) * budget // _PASS_COST

    def busiest(self, hands: list[Bins]) -> int:
        """The tokens of the replica that has most."""

        def cost(row: list[int]) -> int:
            apart = (at for at, last in zip(row, [-1, *row], strict=False) if at != last + 1)
            added = sum(self.shared[at + 1] - self.shared[at] for at in row)
            return added + sum(self.common[at] for at in apart)

        return max(sum(map(cost, hand)) for hand in hands)


def _nearest_less(values: list[int], order: range, default: int) -> list[int]:
    """For each value, the place of the latest in `order` before it that is less."""
    found, stack = [default] * len(values), list[int]()
    for at in order:
        while stack and values[stack[-1]] >= values[at]:
            stack.pop()
        if stack:
            found[at] = stack[-1]
        stack.append(at)
    return found
