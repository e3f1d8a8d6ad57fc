"""`WeightReceiver`."""

from collections import defaultdict
from datetime import timedelta
from typing import Self

import torch
import torch.distributed as dist
from torch import Tensor

from pgkit.arguments import as_count
from pgkit.errors import ConfigError
from pgkit.rollout.meeting import Meeting
from pgkit.rollout.owners import Owners, moved
from pgkit.rollout.targets import Targets, main_gpu, require_own_memory, tensors_in, wanted_blocks
from pgkit.rollout.transfer import PLAN, Transfer, seconds_of, terms_of
from pgkit.tensors.transfer.holdings import Block
from pgkit.tensors.transfer.rounds import DEFAULT_BUCKET_BYTES


class WeightReceiver:
    """Fills tensors with slices of a trainer's weights, each from a rank that holds it.

    ```python
    with WeightReceiver(store, model.state_dict(), index=0, count=1) as receiver:
        version = receiver.receive()
    ```

    Args:
        store: The one that the `WeightSender` has.
        targets: By Hugging Face name, a whole tensor, `(tensor, offsets)` for the slice that
            starts there, or a list of such slices. Experts may be named one by one or as
            transformers 5 stacks them. The tensors are written in place, and may have any
            floating-point dtype.
        index: This receiver's number, from 0.
        count: How many receivers there are.
        bucket_bytes: A hand-over takes at most two of these in extra memory. The least that any
            process gives counts.
        backend: `"gloo"` or `"nccl"`. The default is as for the sender. NCCL runs on the GPU
            that holds most of the targets, whichever is the current one.
        timeout: Seconds or a `timedelta`, for the others to come to each call.

    Attributes:
        version: That of the weights in `targets`. It is `None` while they are not whole: before the
            first hand-over, and after one that failed part of the way.
        received_bytes: What each hand-over brings.

    Raises:
        ConfigError: On both sides, if a name or a shape is wrong, or if a target's model has moved
            to other memory since the target was taken. Nothing has been sent.
        GroupError: Another process did not come. The message names it.
    """

    version: int | None
    received_bytes: int

    def __init__(
        self,
        store: dist.Store,
        targets: Targets,
        *,
        index: int,
        count: int,
        bucket_bytes: int = DEFAULT_BUCKET_BYTES,
        backend: str | None = None,
        timeout: timedelta | float | None = None,
    ) -> None:
        seconds, last = seconds_of(store, timeout), as_count("count", count) - 1
        meeting = Meeting.join(store, "receiver", as_count("index", index, 0, last), seconds)
        self._targets = targets
        gpu = main_gpu(tensors_in(targets).values())
        about = {"on_gpu": gpu is not None}
        terms = meeting.exchange(PLAN, lambda: terms_of(backend, bucket_bytes, count) | about)
        self._views: dict[Block, list[Tensor]] = defaultdict(list)

        def blocks() -> list[Block]:
            catalogue = meeting.read(terms[0]["catalogue"])
            self._targets = self._targets_for(catalogue)
            tensors = tensors_in(self._targets)
            self._given = {name: (each, each.detach()) for name, each in tensors.items()}
            for block, view in wanted_blocks(self._targets, catalogue):
                self._views[block].append(view)
            require_own_memory(self._views)
            self._owners = Owners({name: view for name, (_, view) in self._given.items()})
            return list(self._views)

        self._transfer = Transfer(meeting, terms, blocks, gpu)
        self.version, self.received_bytes = None, self._transfer.plan.received_bytes

    def receive(self) -> int:
        """Wait for the sender's `send`, fill the targets, and give the weights' version.

        Raises:
            ConfigError: A sender cannot send now, or a target or its model has moved to other
                memory. Nothing was written.
            GroupError: A process was lost, came too late or has closed. The message names it, and
                `version` says whether the targets are whole. Make new ends on both sides.
        """
        version = as_count("version", self._transfer.agree(self._require_memory)[0], 0)
        self.version = None
        self._transfer.run({}, {block: first for block, (first, *_) in self._views.items()})
        with torch.inference_mode():
            for first, *others in self._views.values():
                for other in others:  # as an output layer that is a copy of the embedding
                    if not other.is_set_to(first):
                        other.copy_(first)
        self.version = version
        return version

    def close(self) -> None:
        """The others' next call raises at once. A second call does nothing."""
        self._transfer.close()
        self._views.clear()
        self._given.clear()
        self._targets, self._owners = {}, Owners({})

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _targets_for(self, catalogue: bytes) -> Targets:
        """A subclass may choose its slices once it knows what the senders have."""
        return self._targets

    def _require_memory(self) -> None:
        present = tensors_in(self._targets)
        for name, (tensor, as_given) in self._given.items():
            if present.get(name, tensor).data_ptr() != as_given.data_ptr():
                raise moved(name)
        self._owners.require_unchanged()
        for block, views in self._views.items():
            if not all(view.untyped_storage().nbytes() for view in views):
                raise ConfigError(f"The target of {block.key} has no memory. Allocate it first.")
