"""Enter each optimizer step in the ledger."""

import contextlib

import attrs
import torch
from torch import Tensor

from pgkit.collections import ProcessGroupCollection
from pgkit.models.record import optimizer_record
from pgkit.protocols import Optimizer
from pgkit.upstream.bindings import temporarily
from pgkit.upstream.megatron.optimizers import around_update, reduced_part
from pgkit.upstream.torch.copies import Copies
from pgkit.witness.flags import by_place, on_any_rank
from pgkit.witness.ids import SharedIds
from pgkit.witness.ledger import Ledger
from pgkit.witness.probe import Probe, ids_with_gradient


@attrs.frozen(eq=False)
class _Unread:
    """A step's flags, by id, while the host has not looked at them.

    Attributes:
        seen: Whether its gradient arrived on any member.
        missed: For each of this rank's probes, whether it did not arrive there.
        entered: Whether it entered the layers on this rank.
        summary: How many were seen, and whether any of those was missed on some member.
        copies: They bring `summary` to the host.
    """

    seen: Tensor
    missed: Tensor
    entered: Tensor
    summary: Tensor
    copies: Copies


class Recorder(torch.nn.Module):
    """Takes the rows' gradients as the optimizer gets them, and records them once it has stepped.

    The optimizer itself then sees zeros. So clipping, weight decay, Adam's eps and its momentum
    cannot change what is recorded, and a row never has optimizer state to clear.

    A sample may count in the loss and yet send no gradient into the layers, as behind a head of
    zeros or with an advantage of 0. They then have nothing to lose, so the last probe decides.

    Members talk before the weights change, never after. Whenever a rank is lost, each survivor's
    ledger therefore tells of just the steps that its own weights have had.
    """

    def __init__(self, ledger: Ledger, probes: list[Probe], groups: ProcessGroupCollection) -> None:
        super().__init__()
        self.ledger, self.probes, self.groups = ledger, probes, groups
        self._defers = False
        self._unread: _Unread | None = None
        self._taken: tuple[Tensor, Tensor | None] | None = None
        # Which ids' gradients entered the layers on this rank. A spare entry takes -1.
        self._entered = torch.zeros(len(ledger.steps) + 1, dtype=torch.bool, device=groups.device)

    def watch(self, optimizer: Optimizer) -> None:
        if self not in (watchers := optimizer_record(optimizer).watchers):
            parts = [reduced_part(optimizer, probe.rows) for probe in self.probes]
            around_update(optimizer, lambda: self._take(parts), self._record)
            watchers.append(self)

    def begin_pass(self) -> None:
        """New gradients are on their way, so any that were taken and not applied never will be."""
        self._unread = self._taken = None

    def deferring_reads(self) -> contextlib.AbstractContextManager[object]:
        """Taking the gradients does not make the host wait. All members call `finish_reads`."""
        return temporarily(self, _defers=True)

    def finish_reads(self) -> None:
        """Members talk here if an id arrived only in places. A second call does nothing."""
        unread, self._unread = self._unread, None
        if unread is None:
            return
        unread.copies.wait()
        count, partly = unread.summary.tolist()
        ids, where = unread.seen.nonzero_static(size=count).flatten(), None  # with no second wait
        if partly:
            own = {p.place: here[ids] for p, here in zip(self.probes, unread.missed, strict=True)}
            where = by_place(own, len(self.ledger.masks), self.groups)
            idle = ~(on_any_rank(unread.entered[ids], self.groups) | where[-1])
            where &= ~idle
        self._taken = ids, where

    def watch_entry(self, hidden: Tensor, ids: Tensor | SharedIds) -> None:
        """`hidden` is the last layer's output. Its gradient reaches all layers, as a residual."""

        def note(grad: Tensor) -> None:
            self._entered.index_fill_(0, ids_with_gradient(grad, ids).flatten(), True)

        if hidden.requires_grad:
            hidden.register_hook(note)

    def sharded_state_dict(
        self, prefix: str = "", *args: object, **kwargs: object
    ) -> dict[str, object]:
        return self.ledger.sharded_state_dict(f"{prefix}ledger.")

    def _take(self, parts: list[slice]) -> None:
        if self._unread is None and self._taken is None:
            self._unread = self._merged_flags(parts)
        if not self._defers:
            self.finish_reads()

    def _merged_flags(self, parts: list[slice]) -> _Unread:
        capacity, device = len(self.ledger.steps), self.groups.device
        seen = torch.zeros(capacity, dtype=torch.bool, device=device)
        missed = torch.zeros(len(self.probes), capacity, dtype=torch.bool, device=device)
        for probe, part, missed_here in zip(self.probes, parts, missed, strict=True):
            grad = vars(probe.rows)["main_grad"]
            arrived = grad[part].bool()
            seen[part] |= arrived
            missed_here[part] = ~arrived
            grad.zero_()
        seen, missed_somewhere = on_any_rank(torch.stack([seen, missed.amax(0)]), self.groups)
        entered, copies = self._entered.clone(), Copies()
        self._entered.zero_()
        summary = copies.to_host(torch.stack([seen.sum(), (seen & missed_somewhere).any()]))
        return _Unread(seen, missed, entered, summary, copies)

    def _record(self) -> None:
        self.finish_reads()  # in case the optimizer's step went round `step_with_ready_grads`
        if self._taken is not None:
            self.ledger.record(*self._taken)
        self._taken = None
