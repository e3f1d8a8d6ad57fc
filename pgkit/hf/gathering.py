"""Put Hugging Face weights together from the parts that a group's ranks hold."""

import functools
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Self

import attrs
import torch
import torch.distributed as dist
from torch import Tensor

from pgkit.errors import ConfigError
from pgkit.families.weights import Weight
from pgkit.hf.pretrained import Pretrained
from pgkit.models.lora import Merger
from pgkit.tensors.box import Box

NamedBox = tuple[str, Box]
Senders = dict[str, dict[Box, int]]  # for each weight and box, the sender's rank in the group
_WORDS = (torch.int64, torch.int32, torch.int16, torch.uint8)


def first_holders(weights: Iterable[Weight], held: Sequence[Sequence[NamedBox]]) -> Senders:
    """For those of `weights` that the group has whole. `held` has each rank's parts."""
    chosen: Senders = defaultdict(dict)
    for rank, parts in enumerate(held):
        for name, box in parts:
            chosen[name].setdefault(box, rank)
    whole = (w for w in weights if sum(box.numel for box in chosen[w.name]) == w.numel)
    return {weight.name: chosen[weight.name] for weight in whole}


def gather_whole(
    source: Pretrained,
    weights: Sequence[Weight],
    own: Mapping[NamedBox, Tensor],
    senders: Senders,
    group: dist.ProcessGroup,
    merger: Merger,
    device: torch.device,
) -> dict[str, Tensor]:
    """All ranks of `group` call it, and each gets all of `weights`."""
    empty = functools.partial(torch.empty, device=device)
    whole = {w.name: empty(w.grid, dtype=source.dtype_of(w)) for w in weights}
    by_sender: dict[tuple[int, int], list[NamedBox]] = defaultdict(list)
    for name, tensor in whole.items():
        for box, sender in senders[name].items():
            by_sender[sender, tensor.itemsize].append((name, box))
    arriving = []
    for (sender, _), parts in sorted(by_sender.items()):
        sizes = [box.numel for _, box in parts]
        flat = empty(sum(sizes), dtype=whole[parts[0][0]].dtype)
        slots = dict(zip(parts, flat.split(sizes), strict=True))
        if sender == group.rank():
            for (name, box), slot in slots.items():
                merger.copy(slot.view(box.shape), own[name, box])
        arriving.append((dist.broadcast(flat, group=group, group_src=sender, async_op=True), slots))
    for work, slots in arriving:
        work.wait()
        for (name, box), slot in slots.items():
            whole[name][box.slices_in(Box.whole(whole[name].shape))] = slot.view(box.shape)
    return {weight.name: whole[weight.name].view(weight.shape) for weight in weights}


@attrs.frozen(eq=False)
class Checksums:
    """Of tensors' bits. torch's version counters miss what optimizers and collectives write."""

    tensors: list[Tensor]
    sums: list[Tensor]

    @classmethod
    def of(cls, tensors: list[Tensor]) -> Self:
        return cls(tensors, list(map(_checksum, tensors)))

    def require_same(self) -> None:
        if self.tensors and not torch.stack(self.sums).equal(
            torch.stack(self.of(self.tensors).sums)
        ):
            raise ConfigError(
                "The weights have changed since they were asked for. Iterate to the end before the "
                "next step or load, or ask for them again."
            )


def _checksum(tensor: Tensor) -> Tensor:
    """A sum of the widest words that fit, in their own dtype, so that it copies nothing."""
    flat = tensor.detach().reshape(-1)
    start = flat.storage_offset() * flat.itemsize
    word = next(w for w in _WORDS if not (start % w.itemsize or flat.nbytes % w.itemsize))
    return flat.view(word).sum(dtype=word).long()
