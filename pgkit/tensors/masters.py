"""Copy weights to an optimizer's fp32 master weights, so that its next step starts from them."""

from collections import defaultdict
from collections.abc import Iterable, Mapping

import torch

from pgkit.tensors.box import Box
from pgkit.tensors.shard import Shard
from pgkit.upstream.megatron.optimizers import Slot


@torch.no_grad()
def refresh_masters(slots: Iterable[Slot]) -> None:
    for slot in slots:
        if slot.is_master:
            slot.stepped.copy_(_own_run(slot, slot.parameter))


@torch.no_grad()
def refresh_written_masters(slots: Iterable[Slot], written: Mapping[Shard, Box | None]) -> None:
    """The master of an element that was not written keeps the low bits that its weight lacks."""
    parts: dict[int, list[tuple[Shard, Box | None]]] = defaultdict(list)
    for shard, box in written.items():
        parts[shard.owner.data_ptr()].append((shard, box))
    for slot in (slot for slot in slots if slot.is_master):
        own = parts[slot.parameter.data_ptr()]
        if all(box == shard.box for shard, box in own):
            refresh_masters([slot])
            continue
        changed = torch.zeros_like(slot.parameter, dtype=torch.bool)
        for shard, box in own:
            if box is not None:
                view = shard.tensor[box.slices_in(shard.box)]
                first = view.storage_offset() - slot.parameter.storage_offset()
                changed.as_strided(view.shape, view.stride(), first).fill_(True)
        master = slot.stepped
        mask = _own_run(slot, changed).to(master.device)
        weights = _own_run(slot, slot.parameter).to(master.device)
        master.copy_(torch.where(mask, weights, master.contiguous()))


def _own_run(slot: Slot, whole: torch.Tensor) -> torch.Tensor:
    run = whole.reshape(-1)[slot.start : slot.start + slot.stepped.numel()]
    return run.view(slot.stepped.shape)
