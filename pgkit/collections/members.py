"""All the ranks of a collection, and the groups on which they talk between steps."""

from collections.abc import Sequence
from concurrent.futures import Future, wait
from datetime import timedelta
from typing import Self

import attrs
import torch
import torch.distributed as dist
from torch.distributed import ProcessGroup

from pgkit.collections.backends import device_of, side_backend
from pgkit.collections.communicators import Communicators
from pgkit.errors import absence_error

_IN_A_STEP = ("members", "votes", "pipeline")


@attrs.define(eq=False)
class Members:
    """The ranks that make a call together. It owns their side groups, which training never uses.

    Attributes:
        whole: A group of them all, in their order, if they have one already.
        replica: This rank's data-parallel replica, out of `replicas`.
        has_voted: Whether they have made a call that begins with `Collective.maxima`.
        opening: The first step of their latest call, if it was left to run in the background.
        broken: The side groups to replace. After a timeout gloo closes their sockets for good.
        one_call: Whether `whole` was made for a single call. A failure then costs nothing later,
            so it serves as every side group too.
        is_watched: Whether a `ResilientTrainer` tells them of each other's failures.
        failures: How many times work that they did together has raised.
        aborted: Why the groups that their models use were aborted, if they were.
        is_torn: Whether that happened in an optimizer's step, which only some may have taken.
    """

    ranks: Sequence[int]
    device: torch.device
    timeout: timedelta | None
    whole: ProcessGroup | None
    replica: int = 0
    replicas: int = 1
    has_voted: bool = False
    opening: Future[None] | None = None
    broken: set[str] = attrs.Factory(set)
    one_call: bool = False
    is_watched: bool = False
    failures: int = 0
    aborted: str | None = None
    is_torn: bool = False
    _side_groups: dict[str, tuple[Communicators, ProcessGroup]] = attrs.Factory(dict)

    @classmethod
    def of(cls, group: ProcessGroup, timeout: timedelta | None = None) -> Self:
        return cls(dist.get_process_group_ranks(group), device_of(group), timeout, group)

    def group(self) -> ProcessGroup:
        """A group of all members, for blocking calls between steps."""
        return self.whole or self.side_group("members", None)

    def side_group(self, label: str, backend: str | None = "gloo") -> ProcessGroup:
        """A further group of all members. The first call with a label is collective."""
        if self.one_call and self.whole:
            return self.whole
        if label in self.broken:
            self._close(label, abort=True)
        if label not in self._side_groups:
            backend = side_backend(backend, self.device, len(self.ranks))
            terms = {"purpose": label}
            owner = Communicators(self.ranks, terms, backend=backend, timeout=self.timeout)
            self._side_groups[label] = owner, owner.open(label, self.ranks)
        return self._side_groups[label][1]

    def has_side_group(self, label: str) -> bool:
        return label in self._side_groups and label not in self.broken

    def step_groups(self) -> list[ProcessGroup]:
        """The groups of theirs in which a rank can wait during a step."""
        sides = [self._side_groups[name][1] for name in _IN_A_STEP if name in self._side_groups]
        return [self.whole, *sides] if self.whole else sides

    def give_up(self, why: str, *, is_torn: bool) -> None:
        """Note that those groups were aborted. Each is made anew when it is next used."""
        self.aborted, self.is_torn, self.whole = why, is_torn, None
        self.broken.update(self._side_groups.keys() & _IN_A_STEP)

    def require_not_aborted(self) -> None:
        """Every member knows of an abort, so this need not communicate."""
        if self.aborted:
            raise absence_error(f"This collection's groups were aborted earlier. {self.aborted}")

    def finish_opening(self) -> None:
        if self.opening:
            wait([self.opening])  # its error is for the call that it opened
            self.opening = None

    def close(self, *, abort: bool = False) -> None:
        for label in list(self._side_groups):
            self._close(label, abort=abort or label in self.broken)
        self.whole = None

    def _close(self, label: str, *, abort: bool) -> None:
        self.broken.discard(label)
        self._side_groups.pop(label)[0].close(abort=abort)
