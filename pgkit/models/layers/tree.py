"""A packed row whose sequences are the branches of a tree, as its layers need to know it."""

import functools
import itertools
from typing import NamedTuple

import attrs
import torch
from torch import Tensor

from pgkit.kernels.attention import Branches
from pgkit.kernels.pieces import Rectangle
from pgkit.kernels.segments import TreeSegment
from pgkit.kernels.zigzag import context_places, own_runs
from pgkit.upstream.torch.copies import to_device


class Branch(NamedTuple):
    """The tokens of one sample that no earlier sample has.

    Attributes:
        length: With its padding, and before context parallelism.
        first: Its first token's position in the sample.
        parent: The number of the branch that has the token before that, if there is one.
    """

    length: int
    first: int
    parent: int | None


class Gather(NamedTuple):
    """Keys for a packed kernel: their places in the row, and what it takes after its tensors."""

    places: Tensor
    query_bounds: Tensor
    key_bounds: Tensor
    most_queries: int
    most_keys: int


@attrs.frozen(eq=False)
class Tree:
    """Each branch is followed by all that grow from it, and those that fork latest come first.

    Context parallelism splits a branch as it does any packed sequence. A *place* counts in the
    whole row, and a *slot* in this rank's part of it.
    """

    branches: list[Branch]
    cp_size: int
    cp_rank: int
    device: torch.device
    _gathers: dict[int | None, Gather] = attrs.field(init=False, factory=dict)

    @functools.cached_property
    def starts(self) -> list[int]:
        return [0, *itertools.accumulate(branch.length for branch in self.branches)]

    @functools.cached_property
    def paths(self) -> list[Tensor]:
        """For each branch, the places of its whole sample. They are on the host."""
        paths: list[Tensor] = []
        for start, (length, first, parent) in zip(self.starts, self.branches, strict=False):
            own = torch.arange(start, start + length)
            paths.append(own if parent is None else torch.cat([paths[parent][:first], own]))
        return paths

    @functools.cached_property
    def longest(self) -> int:
        return max(branch.first + branch.length for branch in self.branches)

    @functools.cached_property
    def held(self) -> Tensor:
        """[CP ranks, slots]: each slot's place. It is on the host."""
        return context_places([branch.length for branch in self.branches], self.cp_size)

    @functools.cached_property
    def in_order(self) -> Tensor:
        """For each place, where it is among all ranks' slots."""
        return to_device(self.held.flatten().argsort(), self.device)

    @functools.cached_property
    def runs(self) -> list[tuple[int, range]]:
        """This rank's slots, as runs of positions in a sample, each with its branch's number."""
        return [
            (number, range(first + run.start, first + run.stop))
            for number, (length, first, _) in enumerate(self.branches)
            for run in own_runs(length, self.cp_size, self.cp_rank)
        ]

    @functools.cached_property
    def positions(self) -> Tensor:
        """Of each of this rank's slots, in its sample."""
        each = [torch.arange(run.start, run.stop) for _, run in self.runs]
        return to_device(torch.cat(each), self.device)

    @functools.cached_property
    def _forks(self) -> list[dict[int, int]]:
        """For each branch, how many of its tokens lie before each fork, in rising order, and the
        number of the first branch that is after all which share those tokens."""
        forks: list[dict[int, int]] = [{} for _ in self.branches]
        for number, (_, first, parent) in reversed(list(enumerate(self.branches))):
            if parent is not None:
                end = max(forks[number].values(), default=number + 1)
                forks[parent].setdefault(first - self.branches[parent].first, end)
        return forks

    @functools.cached_property
    def segments(self) -> list[TreeSegment]:
        segments: list[TreeSegment] = []
        ending_at: dict[tuple[int | None, int], int] = {}
        for number, (length, first, parent) in enumerate(self.branches):
            before = ending_at.get((parent, first))
            for start, stop in itertools.pairwise([0, *self._forks[number], length]):
                segments.append(TreeSegment(stop - start, before))
                before = ending_at[number, first + stop] = len(segments) - 1
        return segments

    @functools.cached_property
    def for_attention(self) -> Branches:
        on_device = to_device(torch.cat(self.paths), self.device).split(list(map(len, self.paths)))
        return Branches([on_device[number] for number, _ in self.runs], self._pieces())

    def _pieces(self) -> list[Rectangle]:
        pieces, slot = [], 0
        for number, run in self.runs:
            start, queries = self.starts[number], slice(slot, slot + len(run))
            own = start + run.start - self.branches[number].first
            pieces.append(Rectangle(queries, slice(own, own + len(run)), causal=True))
            if own > start:
                pieces.append(Rectangle(queries, slice(start, own), causal=False))
            slot = queries.stop
        for number, forks in enumerate(self._forks):
            start, after = self.starts[number], self.starts[number + 1] // self.cp_size
            for since, fork in itertools.pairwise([0, *forks]):
                queries = slice(after, self.starts[forks[fork]] // self.cp_size)
                pieces.append(Rectangle(queries, slice(start + since, start + fork), causal=False))
        return pieces

    def gather(self, back: int | None) -> Gather:
        """Each run is a sequence, whose keys end with its own and reach `back` before them."""
        if back not in self._gathers:
            keys = [
                self.paths[number][0 if back is None else max(run.start - back, 0) : run.stop]
                for number, run in self.runs
            ]
            counts = [len(run) for _, run in self.runs], list(map(len, keys))
            query_bounds, key_bounds = (
                to_device(torch.tensor([0, *itertools.accumulate(each)]).int(), self.device)
                for each in counts
            )
            places = to_device(torch.cat(keys), self.device)
            self._gathers[back] = Gather(places, query_bounds, key_bounds, *map(max, counts))
        return self._gathers[back]


def mark_as_tree(bounds: Tensor, tree: Tree) -> None:
    """The bounds are all of `PackedSeqParams` that Megatron's rotary embedding is given."""
    vars(bounds)["tree"] = tree


def tree_of(bounds: Tensor | None) -> Tree | None:
    return getattr(bounds, "tree", None)
