"""Run a recurrence over a tree, so that each branch goes on from its parent's state."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor

State = TypeVar("State")


class TreeSegment(NamedTuple):
    """Neighbouring tokens with no fork among them. `parent` numbers the one before, if any."""

    length: int
    parent: int | None


def along_segments(
    row: Tensor,
    segments: Sequence[TreeSegment],
    step: Callable[[Tensor, State], tuple[Tensor, State]],
    start: State,
    dim: int,
) -> Tensor:
    """`step` takes a segment's tokens and the state before them, and gives the state after too."""
    parents = {segment.parent for segment in segments}
    states: dict[int | None, State] = {None: start}
    outputs = []
    for number, tokens in enumerate(row.split([segment.length for segment in segments], dim)):
        output, state = step(tokens, states[segments[number].parent])
        outputs.append(output)
        if number in parents:
            states[number] = state
    return torch.cat(outputs, dim)
