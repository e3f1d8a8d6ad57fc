"""Put Hugging Face weights together from the parts that a group's ranks hold."""

import functools
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from operator import attrgetter
from typing import Self

import attrs
import torch
import torch.distributed as dist
from torch import Tensor

from pgkit.collections import ProcessGroupCollection
from pgkit.collections.collective import gather
from pgkit.errors import ConfigError
from pgkit.families.weights import Weight
from pgkit.hf.pretrained import Pretrained
from pgkit.models.lora import Change
from pgkit.tensors.box import Box
from pgkit.tensors.shard import Shard
from pgkit.tensors.view import ModelView

_NamedBox = tuple[str, Box]
_WORDS = (torch.int64, torch.int32, torch.int16, torch.uint8)


def batches(
    weights: Iterable[Weight], most: int, size: Callable[[Weight], int] = attrgetter("numel")
) -> list[list[Weight]]:
    """Runs of weights whose sizes add up to `most` or less. A larger weight is alone in its run."""
    runs: list[list[Weight]] = []
    room = 0
    for weight in weights:
        if size(weight) > room:
            runs.append([])
            room = most
        runs[-1].append(weight)
        room -= size(weight)
    return runs


def whole_replica(weight: Weight) -> str:
    """The role whose group holds one copy of every such weight."""
    return "tp_ep_pp" if weight.of_experts else "mp"


class Senders:
    """Which rank sends each part of `weights`: the first that holds it. All members make it.

    Args:
        role_of: Names the group that puts a weight together.

    Attributes:
        parts: For each weight that this rank's group has whole, its boxes and their senders there.
    """

    def __init__(
        self,
        weights: Iterable[Weight],
        shards: Sequence[Shard],
        groups: ProcessGroupCollection,
        role_of: Callable[[Weight], str] = whole_replica,
    ) -> None:
        self._groups, self._role_of = groups, role_of
        self.parts: dict[str, dict[Box, int]] = {}
        for group, members in self.by_group(weights):
            chosen: dict[str, dict[Box, int]] = {weight.name: {} for weight in members}
            own = [(shard.key, shard.box) for shard in shards if shard.key in chosen]
            for rank, held in enumerate(gather(own, group).values()):
                for name, box in held:
                    chosen[name].setdefault(box, rank)
            whole = (w for w in members if sum(box.numel for box in chosen[w.name]) == w.numel)
            self.parts |= {weight.name: chosen[weight.name] for weight in whole}

    def by_group(self, weights: Iterable[Weight]) -> list[tuple[dist.ProcessGroup, list[Weight]]]:
        roles = defaultdict(list)
        for weight in weights:
            roles[self._role_of(weight)].append(weight)
        return [(getattr(self._groups, role), members) for role, members in roles.items()]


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
        self, weights: Iterable[Weight], senders: Senders, to: int | None = None
    ) -> dict[str, Tensor]:
        """The whole `weights`, by name. Given `to`, only the groups of that rank take part."""
        whole: dict[str, Tensor] = {}
        for group, members in senders.by_group(weights):
            if to is None or to in dist.get_process_group_ranks(group):
                whole |= self._gather_in(group, members, senders)
        return whole

    def _gather_in(
        self, group: dist.ProcessGroup, weights: Sequence[Weight], senders: Senders
    ) -> dict[str, Tensor]:
        """All ranks of `group` call it, and each gets all of `weights`."""
        empty = functools.partial(torch.empty, device=self._device)
        whole = {w.name: empty(w.grid, dtype=self._source.dtype_of(w)) for w in weights}
        by_sender: dict[tuple[int, int], list[_NamedBox]] = defaultdict(list)
        for name, tensor in whole.items():
            for box, sender in senders.parts[name].items():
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
