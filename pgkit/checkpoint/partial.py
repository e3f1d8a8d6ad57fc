"""Keep what a checkpoint lacks, where it is bound up with what the checkpoint has."""

from collections import defaultdict
from collections.abc import Iterable, Sequence

import torch

from pgkit.tensors.box import Box
from pgkit.tensors.optimizer import refresh_masters
from pgkit.tensors.shard import Shard
from pgkit.upstream.megatron.optimizers import Slot


@torch.no_grad()
def refresh_loaded_masters(
    slots: Iterable[Slot], shards: Sequence[Shard], filled: Iterable[tuple[Shard, Box]]
) -> None:
    """The master of an element that was not loaded keeps the low bits that its weight lacks."""
    loaded = dict(filled)
    parts: dict[int, list[tuple[Shard, Box | None]]] = defaultdict(list)
    for shard in shards:
        parts[shard.owner.data_ptr()].append((shard, loaded.get(shard)))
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
        master, run = slot.stepped, slice(slot.start, slot.start + slot.stepped.numel())
        mask, weights = (
            whole.reshape(-1)[run].view_as(master).to(master.device)
            for whole in (changed, slot.parameter)
        )
        master.copy_(torch.where(mask, weights, master))


def with_new_groups(saved: object, own: object, was_saved: Sequence[bool]) -> object:
    """A torch scheduler's saved state, with the new parameter groups' entries in its lists."""
    if type(saved) is dict and type(own) is dict:
        return {name: with_new_groups(v, own.get(name), was_saved) for name, v in saved.items()}
    if not (isinstance(saved, list) and isinstance(own, list)):
        return saved
    if len(saved) == len(own):  # the schedulers in a chain, for one
        return [with_new_groups(*pair, was_saved) for pair in zip(saved, own, strict=True)]
    if (len(saved), len(own)) != (sum(was_saved), len(was_saved)):
        return saved
    entries = iter(saved)
    return [next(entries) if old else entry for entry, old in zip(own, was_saved, strict=True)]
