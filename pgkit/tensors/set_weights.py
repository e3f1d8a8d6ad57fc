"""Make an optimizer go on from weights that the user has set since its last step.

A step copies the optimizer's master weights over a 16-bit model. Writes through `.data` leave no
trace on a parameter, so the two are compared.
"""

import itertools

import torch
from torch import Tensor

from pgkit.tensors.box import Box
from pgkit.tensors.coded import Coded
from pgkit.tensors.flat import split_box
from pgkit.tensors.kinds import kind_of
from pgkit.tensors.optimizer import own_master_slots
from pgkit.upstream.megatron.optimizers import slots_by_optimizer
from pgkit.upstream.megatron.ownership import is_megatron_optimizer
from pgkit.upstream.megatron.set_weights import adopt_set_weights, largest_gaps, return_to_buffers
from pgkit.upstream.megatron.wrappers import inner_optimizers
from pgkit.upstream.torch.copies import Copies


class SetWeights:
    """Making it starts the comparison. The host waits for that only in `adopt`, if at all.

    Args:
        at_once: The most elements to compare at a time, for a caller that has little memory.
    """

    @torch.no_grad()
    def __init__(
        self, optimizer: object, *, move_parameters: bool = True, at_once: int | None = None
    ) -> None:
        self._at_once = at_once
        self._pairs: list[tuple[Tensor, Tensor]] = []
        self._stepping: list[torch.optim.Optimizer] = []
        # torch's own optimizers step the weights themselves.
        for inner in inner_optimizers(optimizer) if is_megatron_optimizer(optimizer) else ():
            if move_parameters:  # otherwise either side may be offloaded
                return_to_buffers(inner)
            for own, slots in slots_by_optimizer(inner):
                self._stepping.append(own)
                for slot in (*slots, *own_master_slots(own, slots)):
                    if slot.is_master and slot.stepped.numel():
                        self._add(_own_part(slot.parameter, slot.start, slot.stepped), slot.stepped)
        self._copies = Copies()
        # There is more than one device if only some chunks are offloaded.
        runs = itertools.groupby(largest_gaps(self._pairs, at_once), lambda gap: gap.device)
        self._gaps = [self._copies.to_host(torch.stack(list(run))) for _, run in runs]

    def adopt(self) -> None:
        """A second call does nothing."""
        self._copies.wait()
        gaps = [gap for run in self._gaps for gap in run.tolist()]
        if changed := [pair for pair, gap in zip(self._pairs, gaps, strict=True) if gap != 0]:
            adopt_set_weights(changed)
            for optimizer in self._stepping:
                kind_of(optimizer).written()
        self._pairs, self._gaps = [], []

    def _add(self, weight: Tensor, master: Tensor | Coded) -> None:
        if isinstance(master, Coded):  # it is brought up to date with no wait for the device
            master.coding.follow(weight)
        elif self._at_once:
            runs = split_box(Box.whole(tuple(weight.shape)), self._at_once)
            self._pairs += [(weight[run.slices], master[run.slices]) for run in runs]
        else:
            self._pairs.append((weight, master))


def _own_part(parameter: Tensor, start: int, master: Tensor) -> Tensor:
    if master.numel() == parameter.numel():
        return parameter.view(master.shape)
    return parameter.view(-1)[start : start + master.numel()]
