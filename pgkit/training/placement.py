"""Which of a microbatch's tokens this rank feeds to the model, and where. It needs no processes."""

import functools
import itertools
import math
from typing import Self

import attrs
import torch
from torch import Tensor

from pgkit.kernels.zigzag import context_positions
from pgkit.models.layers.tree import Tree
from pgkit.training.microbatch import Microbatch
from pgkit.upstream.torch.copies import to_device

PADDING = -1


@attrs.frozen
class Split:
    """How sequences are cut. `sp_size` is the TP size under sequence parallelism, else 1.

    A rank's part of a row is padded to a multiple of `alignment`, as FP8's and FP4's kernels need.
    With `always_packed`, rows are packed too, so that the model can be told their real lengths.
    """

    cp_size: int
    cp_rank: int
    sp_size: int
    alignment: int = 1
    always_packed: bool = False
    sp_rank: int = 0

    @property
    def sequence_multiple(self) -> int:
        return 2 * self.cp_size if self.cp_size > 1 else 1

    @property
    def row_multiple(self) -> int:
        return math.lcm(self.sequence_multiple, self.cp_size * self.sp_size * self.alignment)

    def cut(self, pieces: list[Tensor]) -> tuple[Tensor, list[int]]:
        """From sequences as [rows, tokens], this rank's [rows, slots] and their padded lengths."""
        lengths = [_round_up(max(piece.size(1), 1), self.sequence_multiple) for piece in pieces]
        lengths[-1] += _round_up(sum(lengths), self.row_multiple) - sum(lengths)
        own = [
            torch.nn.functional.pad(piece, (0, length - piece.size(1)), value=PADDING)[
                :, context_positions(length, self.cp_size)[self.cp_rank]
            ]
            for piece, length in zip(pieces, lengths, strict=True)
        ]
        return torch.cat(own, dim=1), lengths


@attrs.frozen(eq=False)
class Sharing:
    """How a row computes its samples' common prefixes once.

    Attributes:
        computed: The flat indices of the tokens that have a slot of their own, on any rank.
        sample_lengths: For each branch, the length of the sample that it ends.
        outputs: The output layer's slots, of which a token has one for each of its labels.
        sources: For those of them that this rank feeds, the slot of its hidden states. It is
            `None` if no token needs a second, or if the output layer takes whole samples.
        places: The flat index of each token of the samples, and its place in the tree.
        unshared: [slots, rows]: the flat indices of this rank's hidden states without sharing.
    """

    tree: Tree
    computed: Tensor
    sample_lengths: list[int]
    outputs: "Placement"
    sources: Tensor | None
    places: tuple[Tensor, Tensor]
    unshared: Tensor

    @functools.cached_property
    def origins(self) -> Tensor:
        """For each of `unshared`, where it is among all ranks' slots, or -1 for padding."""
        tokens, places = self.places
        origin_of = torch.full((int(tokens.max()) + 2,), PADDING)  # the last is padding's
        origin_of[tokens] = self.tree.held.flatten().argsort()[places]
        return origin_of[self.unshared]

    @functools.cached_property
    def is_computed(self) -> Tensor:
        """For each of `unshared`, whether it is the copy that `computed` has."""
        return torch.isin(self.unshared, self.computed)


@attrs.frozen(eq=False)
class Placement:
    """Padding goes after a sequence's last token, where causal attention never looks.

    Attributes:
        index: [rows, slots]: each slot's flat index in the user's microbatch, or -1 for padding.
        lengths: The padded lengths, before context parallelism, if the one row is packed.
        padded: Whether any rank may have padding.
        copies: If a slot stands for several tokens: the flat index of each token that this rank's
            slots stand for, and its slot. `index` then has one of them.
    """

    index: Tensor
    lengths: list[int] | None
    padded: bool
    copies: tuple[Tensor, Tensor] | None = None
    sharing: Sharing | None = None

    @classmethod
    def of(cls, microbatch: Microbatch, split: Split) -> Self:
        packed = microbatch.lengths is not None or split.always_packed
        if not packed:
            pieces = [microbatch.kept.view_as(microbatch.input_ids)]
        else:
            pieces = list(microbatch.kept[None].split(microbatch.real_lengths, dim=1))
        index, lengths = split.cut(pieces)
        padded = index.numel() * split.cp_size != len(microbatch.kept)
        return cls(index, lengths if packed else None, padded)

    @classmethod
    def empty(cls, like: "Placement | None", split: Split) -> Self:
        """Only padding, for a rank that must keep step with others."""
        shape = like.index.shape if like else (1, split.row_multiple // split.cp_size)
        return cls(torch.full(shape, PADDING), None, padded=True)

    @classmethod
    def as_given(cls, microbatch: Microbatch) -> Self:
        shape = microbatch.input_ids.shape
        return cls(torch.arange(shape.numel()).view(shape), None, padded=False)

    @property
    def outputs(self) -> "Placement":
        return self.sharing.outputs if self.sharing else self

    @property
    def is_padding(self) -> Tensor:
        return self.index == PADDING

    @property
    def bounds(self) -> list[int]:
        return [0, *itertools.accumulate(self.lengths or [])]

    def pick(self, values: Tensor, fill: int = 0) -> Tensor:
        """From the user's [batch, sequence] to this rank's [rows, slots], with any further axes."""
        padded = torch.cat([values.flatten(0, 1), values.new_full((1, *values.shape[2:]), fill)])
        return padded[to_device(self.index, values.device)]

    def total(self, values: Tensor) -> Tensor:
        """As `pick` on the host, with the sum over each slot's copies."""
        if self.copies is None:
            return self.pick(values)
        tokens, slots = self.copies
        return values.new_zeros(self.index.shape).index_add(
            1, slots, values.flatten()[tokens][None]
        )

    def put_back(self, values: Tensor, shape: torch.Size) -> Tensor:
        """The inverse of `pick`, with any further axes. Tokens held elsewhere are zero."""
        tokens, flat = shape.numel(), values.flatten(0, 1)
        if self.copies is None:  # padding goes to a spare row
            index = to_device(self.index.flatten() % (tokens + 1), values.device)
        else:
            index, slots = (to_device(each, values.device) for each in self.copies)
            flat = flat.index_select(0, slots)
        whole = flat.new_zeros(tokens + 1, *flat.shape[1:]).index_add(0, index, flat)
        return whole[:tokens].view(*shape, *flat.shape[1:])


def _round_up(value: int, multiple: int) -> int:
    return -(-value // multiple) * multiple
