"""Put Hugging Face weights together from the parts that a group's ranks hold."""

import functools
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Self

import attrs
import torch
import torch.distributed as dist
from torch import Tensor

from pgkit.collections.collective import gather
from pgkit.errors import ConfigError
from pgkit.families.weights import Weight
from pgkit.hf.pretrained import Pretrained
from pgkit.models.lora import Change
from pgkit.tensors.box import Box
from pgkit.tensors.shard import Shard
from pgkit.tensors.view import ModelView

NamedBox = tuple[str, Box]
Senders = dict[str, dict[Box, int]]  # for each weight and box, the sender's rank in the group
_WORDS = (torch.int64, torch.int32, torch.int16, torch.uint8)


def parts_by_rank(
    weights: Iterable[Weight], shards: Iterable[Shard], group: dist.ProcessGroup
) -> list[list[NamedBox]]:
    """The parts of `weights` that each rank of `group` holds. All of them call it."""
    names = {weight.name for weight in weights}
    own = [(shard.key, shard.box) for shard in shards if shard.key in names]
    return list(gather(own, group).values())


def first_holders(weights: Iterable[Weight], held: Sequence[Sequence[NamedBox]]) -> Senders:
    """For those of `weights` that the group has whole. `held` has each rank's parts."""
    chosen: Senders = defaultdict(dict)
    for rank, parts in enumerate(held):
        for name, box in parts:
            chosen[name].setdefault(box, rank)
    whole = (w for w in weights if sum(box.numel for box in chosen[w.name]) == w.numel)
    return {weight.name: chosen[weight.name] for weight in whole}


class Reading:
    """This rank's `shards` of `source`, as they are at this moment. All members make it.

    `changes` is as in `ModelView.read`.
    """

    def __init__(
        self,
        view: ModelView,
        source: Pretrained,
        shards: Sequence[Shard],
        changes: Iterable[Change] | None,
    ) -> None:
        self._source, self._device = source, view.groups.device
        self._merges = view.read(changes)
        self._own = {(shard.key, shard.box): shard for shard in shards}
        # For each weight, the tensors that this rank's parts of it are made from.
        self._inputs: dict[str, list[Tensor]] = defaultdict(list)
        memory = {shard.owner: shard.owner.detach() for shard in shards}
        for name, owner in dict.fromkeys((shard.key, shard.owner) for shard in shards):
            merge = self._merges.get(owner)
            self._inputs[name] += [memory[owner], *(merge.matrices() if merge else ())]

    def checksums(self, weights: Iterable[Weight]) -> "Checksums":
        inputs = (tensor for weight in weights for tensor in self._inputs[weight.name])
        return Checksums.of(list(dict.fromkeys(inputs)))

    def gather(
        self, weights: Sequence[Weight], senders: Senders, group: dist.ProcessGroup
    ) -> dict[str, Tensor]:
        """All ranks of `group` call it, and each gets all of `weights`."""
        empty = functools.partial(torch.empty, device=self._device)
        whole = {w.name: empty(w.grid, dtype=self._source.dtype_of(w)) for w in weights}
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
                for part, slot in slots.items():
                    self._copy(slot, self._own[part])
            work = dist.broadcast(flat, group=group, group_src=sender, async_op=True)
            arriving.append((work, slots))
        for work, slots in arriving:
            work.wait()
            for (name, box), slot in slots.items():
                whole[name][box.slices] = slot.view(box.shape)
        return {weight.name: whole[weight.name].view(weight.shape) for weight in weights}

    def _copy(self, slot: Tensor, shard: Shard) -> None:
        if self._merges and (merge := self._merges.get(shard.owner)):
            merge.copy(slot.view(shard.box.shape), shard.tensor)
        else:
            slot.view(shard.box.shape).copy_(shard.tensor)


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
