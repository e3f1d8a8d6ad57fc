"""Which of a microbatch's tokens this rank feeds to the model, and where. It needs no processes."""

import itertools
import math
from typing import Self

import attrs
import torch
from torch import Tensor

from pgkit.kernels.zigzag import context_positions
from pgkit.training.microbatch import Microbatch
from pgkit.upstream.torch.copies import to_device

_PADDING = -1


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

    @property
    def sequence_multiple(self) -> int:
        return 2 * self.cp_size if self.cp_size > 1 else 1

    @property
    def row_multiple(self) -> int:
        return math.lcm(self.sequence_multiple, self.cp_size * self.sp_size * self.alignment)


@attrs.frozen(eq=False)
class Placement:
    """Padding goes after a sequence's last token, where causal attention never looks.

    Attributes:
        index: [rows, slots]: each slot's flat index in the user's microbatch, or -1 for padding.
        lengths: The padded lengths, before context parallelism, if the one row is packed.
        padded: Whether any rank has padding.
    """

    index: Tensor
    lengths: list[int] | None
    padded: bool

    @classmethod
    def of(cls, microbatch: Microbatch, split: Split) -> Self:
        packed = microbatch.lengths is not None or split.always_packed
        if not packed:
            pieces = [microbatch.kept.view_as(microbatch.input_ids)]
        else:
            pieces = list(microbatch.kept[None].split(microbatch.real_lengths, dim=1))
        lengths = [_round_up(max(piece.size(1), 1), split.sequence_multiple) for piece in pieces]
        lengths[-1] += _round_up(sum(lengths), split.row_multiple) - sum(lengths)
        own = [
            torch.nn.functional.pad(piece, (0, length - piece.size(1)), value=_PADDING)[
                :, context_positions(length, split.cp_size)[split.cp_rank]
            ]
            for piece, length in zip(pieces, lengths, strict=True)
        ]
        index = torch.cat(own, dim=1)
        padded = index.numel() * split.cp_size != len(microbatch.kept)
        return cls(index, lengths if packed else None, padded)

    @classmethod
    def empty(cls, like: "Placement | None", split: Split) -> Self:
        """Only padding, for a rank that must keep step with others."""
        shape = like.index.shape if like else (1, split.row_multiple // split.cp_size)
        return cls(torch.full(shape, _PADDING), None, padded=True)

    @property
    def is_padding(self) -> Tensor:
        return self.index == _PADDING

    @property
    def bounds(self) -> list[int]:
        return [0, *itertools.accumulate(self.lengths or [])]

    def pick(self, values: Tensor, fill: int = 0) -> Tensor:
        """From the user's [batch, sequence] to this rank's [rows, slots], with any further axes."""
        padded = torch.cat([values.flatten(0, 1), values.new_full((1, *values.shape[2:]), fill)])
        return padded[to_device(self.index, values.device)]

    def put_back(self, values: Tensor, shape: torch.Size) -> Tensor:
        """The inverse of `pick`, with any further axes. Tokens held elsewhere are zero."""
        tokens = shape.numel()
        # Padding goes to a spare row.
        index = to_device(self.index.flatten() % (tokens + 1), values.device)
        flat = values.flatten(0, 1)
        whole = flat.new_zeros(tokens + 1, *flat.shape[1:]).index_add(0, index, flat)
        return whole[:tokens].view(*shape, *flat.shape[1:])


def _round_up(value: int, multiple: int) -> int:
    return -(-value // multiple) * multiple
