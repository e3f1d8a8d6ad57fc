"""How the ranks of all parts come to one verdict."""

import contextlib
from collections.abc import Callable, Iterator
from typing import TypeVar

import torch
import torch.distributed as dist

from pgkit.collections.collection import members_of
from pgkit.collections.collective import Collective, gather
from pgkit.collections.failures import Work, failing_among, is_from_waiting
from pgkit.collections.members import Members
from pgkit.errors import absence_error
from pgkit.models.parts import LANGUAGE, Parts
from pgkit.upstream.megatron.wrappers import gathers_late
from pgkit.upstream.torch.copies import to_device

T = TypeVar("T")


def opening(model: Parts) -> Collective:
    """For a call's first vote, unless an earlier failure has aborted the groups."""
    for members in (model.members, *(members_of(part.collection) for part in model.own)):
        members.require_not_aborted()
    return Collective(model.members)


def failing_as_one(model: Parts, call: str) -> contextlib.AbstractContextManager[Work]:
    collections = [part.collection for part in model.own]
    return failing_among(model.members, collections, call, is_torn=gathers_late(model.chunks))


def from_each(members: Members, own: T) -> dict[int, T]:
    return gather(own, members.group()) if len(members.ranks) > 1 else {members.ranks[0]: own}


def from_language(model: Parts, own: T | None) -> T:
    """What the language model's ranks all have, on the other ranks too."""
    ranks = model.parts[LANGUAGE].layout.ranks
    if len(ranks) < len(model.members.ranks):
        own = from_each(model.members, own if dist.get_rank() == ranks[0] else None)[ranks[0]]
    assert own is not None
    return own


def summed(members: Members, call: str, *values: float) -> list[float]:
    """Over all members. Unlike a vote, it is woken if one of them aborts the groups."""
    if len(members.ranks) == 1:
        return list(values)
    table = to_device(torch.tensor([1, *values], dtype=torch.float64), members.device)
    dist.all_reduce(table, group=members.group())
    came, *totals = table.tolist()
    if came != len(members.ranks):  # an aborted NCCL collective raises nothing
        raise absence_error(f"Not all ranks came to {call}.")
    return totals


@contextlib.contextmanager
def confirming(
    members: Members, call: str, can_wait: Callable[[Exception], bool] = lambda _: True
) -> Iterator[None]:
    """As `Collective.checking`, inside `failing_as_one`. The groups stay usable.

    `can_wait` says whether an error has left no rank waiting in the block. Any other aborts.
    """
    failure = None
    try:
        yield
    except Exception as error:
        if is_from_waiting(error) or not can_wait(error):
            raise
        failure = error
    if any(summed(members, call, failure is not None)):
        with Collective(members).checking(call):
            if failure:
                raise failure
