"""Bring each pass's forced experts to this rank's routers, and collect those that they chose."""

import contextlib

import torch
import torch.distributed as dist
from torch import Tensor

from pgkit.collections import ProcessGroupCollection
from pgkit.protocols import Config
from pgkit.training.batch import Batch, ForwardPass
from pgkit.training.routers import RoutedCopies
from pgkit.upstream.megatron.replay import FREE, Replay, moe_layers
from pgkit.upstream.megatron.wrappers import unwrap
from pgkit.upstream.torch.copies import to_device


def routed_here(values: Tensor, config: Config, groups: ProcessGroupCollection) -> Tensor:
    """Of values for this rank's [rows, slots], a view of those that its routers see."""
    if not config.sequence_parallel:
        return values
    return values.chunk(groups.tp.size(), dim=1)[groups.tp.rank()]


def routed_copies(
    item: ForwardPass, config: Config, groups: ProcessGroupCollection
) -> RoutedCopies | None:
    if item.microbatch is None or item.placement.copies is None:
        return None
    tokens, slots = item.placement.copies
    own = routed_here(torch.arange(item.placement.index.size(1))[None], config, groups)[0]
    here = (own[0] <= slots) & (slots <= own[-1])
    slots, sequence = slots[here] - own[0], item.microbatch.sequence.flatten()[tokens[here]]
    counts = torch.bincount(slots, minlength=len(own))[:, None]
    slots, sequence, counts = (to_device(x, groups.device) for x in (slots, sequence, counts))
    return RoutedCopies(slots, sequence, item.microbatch.sequences, counts)


class Routes:
    """It does nothing unless the call records routes, or one of its microbatches forces them."""

    def __init__(self, batch: Batch, groups: ProcessGroupCollection) -> None:
        self._config, self._groups = batch.chunks[0].config, groups
        own = (item.microbatch for item in batch.items if item.microbatch)
        needed = batch.options.routing or any(m.routed_experts is not None for m in own)
        self._replay = Replay(list(map(unwrap, batch.chunks))) if needed else None
        self._taken = {item: self._blank(item) for item in batch.items if batch.options.routing}

    def _blank(self, item: ForwardPass) -> Tensor:
        choices = (len(moe_layers(self._config)), self._config.moe_router_topk)
        shape = (*item.placement.index.shape, *choices)
        return torch.full(shape, FREE, dtype=torch.int32, device=self._groups.device)

    def bindings(self) -> contextlib.AbstractContextManager[object]:
        return self._replay.bindings() if self._replay else contextlib.nullcontext()

    def force(self, item: ForwardPass) -> None:
        if self._replay:
            routes = item.microbatch.routed_experts if item.microbatch else None
            if routes is not None:
                own = routed_here(item.placement.pick(routes, FREE), self._config, self._groups)
                routes = to_device(own, self._groups.device)
            self._replay.force(routes)

    def note_taken(self, item: ForwardPass) -> None:
        if self._replay and item in self._taken:
            self._replay.note_taken(routed_here(self._taken[item], self._config, self._groups))

    def whole(self, item: ForwardPass, shape: torch.Size) -> Tensor:
        """All layers' choices for all of a microbatch's tokens. The replica's ranks all call it."""
        routes = item.placement.put_back(self._taken.pop(item) - FREE, shape) + FREE
        for group in (self._groups.tp_cp, self._groups.pp):
            if group.size() > 1:
                dist.all_reduce(routes, dist.ReduceOp.MAX, group)
        return routes.long()
