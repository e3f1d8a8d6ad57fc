"""Run one rank's rounds on real tensors."""

import itertools
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Protocol

import attrs
import torch
import torch.distributed as dist
from torch import Tensor

from pgkit.models.pinned import host_bytes
from pgkit.tensors.flat import boxes_of_range
from pgkit.tensors.transfer.holdings import Block
from pgkit.tensors.transfer.planner import RankPlan
from pgkit.tensors.transfer.rounds import BUCKETS, Message
from pgkit.tensors.transfer.streams import Segment
from pgkit.upstream.torch.copies import Copies

Operation = tuple[Tensor, int, bool]  # the bytes, the peer, and whether they go out
Post = Callable[[list[Operation]], Callable[[], None]]  # starts them, and gives the call that waits


def posting_on(group: dist.ProcessGroup) -> Post:
    def post(operations: list[Operation]) -> Callable[[], None]:
        # One batch, so that NCCL does not hold a receive up behind a send.
        works = dist.batch_isend_irecv(
            [
                dist.P2POp(dist.isend if outgoing else dist.irecv, tensor, peer, group)
                for tensor, peer, outgoing in operations
            ]
        )

        def wait() -> None:
            for work in works:
                work.wait()

        return wait

    return post


class SourceReader(Protocol):
    def copy(self, target: Tensor, view: Tensor) -> None: ...


@attrs.frozen
class Executor:
    """One run. `source` and `target` give the tensor of each block.

    `merges` has the source blocks that an adapter is added to as they are read.
    """

    source: Mapping[Block, Tensor]
    target: Mapping[Block, Tensor]
    post: Post
    device: torch.device
    merges: Mapping[Block, SourceReader] = attrs.Factory(dict)
    _copies: Copies = attrs.field(init=False, factory=Copies)

    def run(self, plan: RankPlan, rounds: Sequence[Sequence[Message]]) -> None:
        in_place = [[self._in_place(message) for message in messages] for messages in rounds]
        staged = [
            sum(m.nbytes for m, tensor in zip(*both, strict=True) if tensor is None)
            for both in zip(rounds, in_place, strict=True)
        ]
        buckets = [self._bucket(max(staged[at::BUCKETS], default=0)) for at in range(BUCKETS)]
        waiting = zip(rounds, in_place, itertools.cycle(buckets))
        flying = deque(itertools.starmap(self._post, itertools.islice(waiting, BUCKETS)))
        self._fill_locally(plan)
        while flying:
            flying.popleft()()
            if following := next(waiting, None):
                flying.append(self._post(*following))
        self._copies.wait()

    def _bucket(self, size: int) -> Tensor:
        held = itertools.chain(self.source.values(), self.target.values())
        if self.device.type == "cpu" and (gpu := next((t.device for t in held if t.is_cuda), None)):
            return host_bytes(size, gpu)
        return torch.empty(size, dtype=torch.uint8, device=self.device)

    def _fill_locally(self, plan: RankPlan) -> None:
        for piece in plan.copies:
            held = self.source[piece.source][piece.box.slices_in(piece.source.box)]
            needed = self.target[piece.target][piece.box.slices_in(piece.target.box)]
            self._read(piece.source, held, into=needed)
        for block, box in plan.zeros:
            self.target[block][box.slices_in(block.box)].zero_()

    def _read(self, block: Block, view: Tensor, into: Tensor) -> None:
        """Copy a view of the source's `block`."""
        if not (self.merges and block in self.merges):
            self._copies.copy(into, view)
        elif into.device == view.device:
            self.merges[block].copy(into, view)
        else:
            self.merges[block].copy(merged := torch.empty_like(into, device=view.device), view)
            self._copies.copy(into, merged)

    def _is_flat(self, view: Tensor, segment: Segment, outgoing: bool) -> bool:
        """Whether its memory holds the values that travel, in their order."""
        merged = outgoing and self.merges and segment.piece.source in self.merges
        return view.is_contiguous() and not merged

    def _post(
        self, messages: Sequence[Message], in_place: Sequence[Tensor | None], bucket: Tensor
    ) -> Callable[[], None]:
        """Start a round. Returns the call that finishes it."""
        staged = [m for m, tensor in zip(messages, in_place, strict=True) if tensor is None]
        slots = _slots(staged, bucket)
        self._settle(bucket)
        operations = []
        for message, tensor in zip(messages, in_place, strict=True):
            if tensor is None:
                tensor = slots[id(message)]
                if message.outgoing:
                    for block, own, slot in self._pairs(message, tensor):
                        self._read(block, own, into=slot)
            # As bytes, which every backend carries, whatever dtypes it knows.
            operations.append((tensor.view(torch.uint8), message.peer, message.outgoing))
        self._settle(bucket)
        wait = self.post(operations)

        def finish() -> None:
            wait()
            for message in staged:
                if not message.outgoing:
                    for _, own, slot in self._pairs(message, slots[id(message)]):
                        self._copies.copy(own, slot)

        return finish

    def _settle(self, bucket: Tensor) -> None:
        """Neither the host nor gloo would wait for what a GPU still copies to or from `bucket`."""
        if bucket.is_cpu:
            self._copies.wait()

    def _in_place(self, message: Message) -> Tensor | None:
        """The message's own memory in the model, if it can travel straight from or to there."""
        segment, *others = message.segments
        if others:
            return None
        view = self._piece(segment, message.outgoing)
        is_flat = self._is_flat(view, segment, message.outgoing)
        if is_flat and (view.dtype, view.device) == (_dtype(message), self.device):
            return view.view(-1)[segment.start : segment.stop]
        return None

    def _piece(self, segment: Segment, outgoing: bool) -> Tensor:
        piece = segment.piece
        block, tensors = (piece.source, self.source) if outgoing else (piece.target, self.target)
        return tensors[block][piece.box.slices_in(block.box)]

    def _pairs(self, message: Message, slot: Tensor) -> Iterator[tuple[Block, Tensor, Tensor]]:
        """For each view of the model in `message`: its source, itself, and its place in `slot`."""
        used = 0
        for segment in message.segments:
            view = self._piece(segment, message.outgoing)
            is_flat = self._is_flat(view, segment, message.outgoing)
            for own in _flat_range(view, segment.start, segment.stop, is_flat):
                yield segment.piece.source, own, slot[used : used + own.numel()].view(own.shape)
                used += own.numel()


def _dtype(message: Message) -> torch.dtype:
    dtype: torch.dtype = getattr(torch, message.segments[0].piece.wire.dtype)
    return dtype


def _slots(messages: Sequence[Message], bucket: Tensor) -> dict[int, Tensor]:
    """Each message's place in `bucket`, by `id`. Wide dtypes go first, so all are aligned."""
    slots, used = {}, 0
    for message in sorted(messages, key=lambda message: -_dtype(message).itemsize):
        slots[id(message)] = bucket[used : used + message.nbytes].view(_dtype(message))
        used += message.nbytes
    return slots


def _flat_range(view: Tensor, start: int, stop: int, is_flat: bool) -> list[Tensor]:
    if is_flat:
        return [view.view(-1)[start:stop]]
    return [view[box.slices] for box in boxes_of_range(tuple(view.shape), start, stop)]
