"""Move any lists of `Shard`s between ranks: weights, optimizer state, or both."""

import hashlib
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from pgkit.arguments import dtype_spelled
from pgkit.collections.collective import Collective, gather
from pgkit.tensors.shard import Shard
from pgkit.tensors.transfer.executor import Executor, SourceReader, posting_on
from pgkit.tensors.transfer.holdings import Block, Holdings, pack_blocks, unpack_blocks
from pgkit.tensors.transfer.planner import plan_rank
from pgkit.tensors.transfer.rounds import DEFAULT_BUCKET_BYTES, RoundCuts, rounds_of


class Exchange:
    """A plan to fill `target` shards from `source` shards. Every member makes it.

    Either list may be empty. A source box may be on any number of ranks, which then share the
    sending. It keeps no tensor, and nothing else may use the members' group during a run.

    Args:
        collective: It fails on all, if some target element would not be written exactly once.
        one_vocabulary: Whether the rows by which two padded tensors differ are known to be padding.
    """

    def __init__(
        self,
        source: Sequence[Shard],
        target: Sequence[Shard],
        collective: Collective,
        *,
        bucket_bytes: int = DEFAULT_BUCKET_BYTES,
        one_vocabulary: bool = True,
    ) -> None:
        self._group = group = collective.members.group()
        self._held, self._needed = list(map(block_of, source)), list(map(block_of, target))
        self._device = device = collective.members.device
        holdings = _holdings(self._held, group, device), _holdings(self._needed, group, device)

        def plan() -> list[int]:
            own = plan_rank(dist.get_rank(), self._held, self._needed, *holdings, one_vocabulary)
            self.plan = own
            return [own.sent_bytes + own.received_bytes, len(own.sends) + len(own.receives)]

        most = (int(max(column)) for column in collective.maxima("plan a transfer", plan))
        self._rounds = rounds_of(self.plan, RoundCuts.of(bucket_bytes, *most))

    @torch.inference_mode()  # which may also write to tensors that were made in it
    def run(
        self,
        source: Sequence[Tensor],
        target: Sequence[Tensor],
        merges: Mapping[int, SourceReader] | None = None,
    ) -> None:
        """Fill `target`. The lists have each shard's present tensor, in the order planned.

        `merges` has the source's shards that need one, by their number in that order.
        """
        filled = dict(zip(self._needed, target, strict=True))
        held = dict(zip(self._held, source, strict=True))
        by_block = {self._held[number]: merge for number, merge in (merges or {}).items()}
        executor = Executor(held, filled, posting_on(self._group), self._device, by_block)
        executor.run(self.plan, self._rounds)
        for block, tensor in zip(self._needed, target, strict=True):
            if tensor is not filled[block]:  # a rank that holds a block twice receives it once
                tensor.copy_(filled[block])


def move_shards(
    source: Sequence[Shard], target: Sequence[Shard], collective: Collective, **options: Any
) -> None:
    """Plan an `Exchange` and run it once."""
    exchange = Exchange(source, target, collective, **options)
    exchange.run([shard.tensor for shard in source], [shard.tensor for shard in target])


def block_of(shard: Shard) -> Block:
    dtype = shard.tensor.dtype
    name = dtype_spelled(dtype)
    return Block(shard.key, shard.global_shape, shard.box, name, dtype.itemsize, shard.padded)


def _holdings(blocks: Sequence[Block], group: dist.ProcessGroup, device: torch.device) -> Holdings:
    """Replicas find each other by a digest, and only the first of them lists what they hold."""
    own = pack_blocks(blocks)
    replicas: dict[tuple[bytes, int], list[int]] = defaultdict(list)
    for rank, summary in gather((hashlib.sha256(own).digest(), len(own)), group).items():
        replicas[summary].append(rank)
    lengths = [length for _, length in replicas]
    listed = torch.zeros(sum(lengths), dtype=torch.uint8, device=device)
    for ranks, part in zip(replicas.values(), listed.split(lengths), strict=True):
        if ranks[0] == dist.get_rank():
            part.copy_(torch.frombuffer(bytearray(own), dtype=torch.uint8))
    dist.all_reduce(listed, group=group)  # all_gather would pad every rank's part to the longest
    inventories = (unpack_blocks(part.numpy().tobytes()) for part in listed.cpu().split(lengths))
    return Holdings(zip(replicas.values(), inventories, strict=True))
