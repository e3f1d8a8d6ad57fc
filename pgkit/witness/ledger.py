"""What the steps so far have applied, in a form that no layout affects. It needs no processes."""

import torch
from megatron.core.dist_checkpointing.mapping import ShardedTensor
from torch import Tensor

from pgkit.checkpoint.storage.keys import WITNESS_KEYS

# The embedding, multi-token prediction and the loss may each have a stage without layers.
_STAGES_WITHOUT_LAYERS = 3
_BITS = 8


def declare(name: str, tensor: Tensor, replica: tuple[int, int, int]) -> ShardedTensor:
    """An entry of a sharded state dict. `replica` is (stage, TP rank, DP-CP rank)."""
    return ShardedTensor.from_rank_offsets(WITNESS_KEYS[name], tensor, replica_id=replica)


def max_stages(num_layers: int) -> int:
    return -(-(num_layers + _STAGES_WITHOUT_LAYERS) // _BITS) * _BITS


def place_masks(stages: int, depth: int) -> Tensor:
    """[2 * stages, bytes]: for each head and tail, its share of `depth` head and tail bits."""
    bits = torch.zeros(stages, 2, 2, depth, dtype=torch.uint8)
    for stage in range(stages):
        for end in range(2):
            bits[stage, end, end, stage * depth // stages : (stage + 1) * depth // stages] = 1
    weights = 2 ** torch.arange(_BITS)
    return (bits.view(2 * stages, -1, _BITS) * weights).sum(-1).to(torch.uint8)


class Ledger(torch.nn.Module):
    """Every rank holds all of it.

    Attributes:
        steps: For each id, in how many steps its gradient was applied anywhere.
        reached: For each id, the parts of the model's depth where it was, as bits. A stage owns an
            even share of the bits, so that another layout can read them.
        allocated: How many ids were ever handed out.
    """

    steps: Tensor
    reached: Tensor
    allocated: Tensor
    masks: Tensor

    def __init__(
        self, capacity: int, stages: int, depth: int, replica: tuple[int, int, int]
    ) -> None:
        super().__init__()
        self.replica = replica
        masks = place_masks(stages, depth)
        self.register_buffer("masks", masks, persistent=False)
        self.register_buffer("steps", torch.zeros(capacity, dtype=torch.int32))
        self.register_buffer("reached", torch.zeros(capacity, masks.size(1), dtype=torch.uint8))
        self.register_buffer("allocated", torch.zeros(1, dtype=torch.int64))

    def allocate(self, count: int) -> Tensor:
        ids = (self.allocated + torch.arange(count, device=self.steps.device)) % len(self.steps)
        self.steps[ids] = 0
        self.reached[ids] = 0
        self.allocated += count
        return ids

    def record(self, ids: Tensor, missed: Tensor | None) -> None:
        """A step applied `ids`, except where `missed`, which is [places, ids], says otherwise."""
        self.steps[ids] += 1
        if missed is None:
            self.reached.index_fill_(0, ids, 2**_BITS - 1)
            return
        for mask, missed_here in zip(self.masks, missed, strict=True):
            self.reached[ids] |= mask * ~missed_here[:, None]

    def at(self, place: int) -> tuple[Tensor, Tensor]:
        """For each id, whether it reached all of a place's share of the depth, and any of it."""
        bits = self.reached & self.masks[place]
        return (bits == self.masks[place]).all(1), (bits != 0).any(1)

    def sharded_state_dict(
        self, prefix: str = "", *args: object, **kwargs: object
    ) -> dict[str, object]:
        return {
            prefix + name: declare(name, getattr(self, name), self.replica)
            for name in ("steps", "reached", "allocated")
        }
