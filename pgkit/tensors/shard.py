"""A rank's part of a tensor."""

import attrs
import torch

from pgkit.tensors.box import Box


@attrs.frozen(eq=False)
class Shard:
    """One box of the whole tensor `key`, held by this rank.

    Attributes:
        key: Megatron's checkpoint name, or Hugging Face's. It is the same under every layout.
        global_shape: Of the whole tensor. Its first `stacked_axes` axes count layers or experts.
        tensor: A detached view of `owner` with the box's shape; writing to it changes the model.
        owner: The parameter or buffer. A gated MLP's weight owns two shards, gate and up.
        replica_id: All zeros on exactly one of the ranks that hold this box.
        padded: Whether the first axis may be longer under another layout, as a vocabulary is.
        stage: If several pipeline stages may each claim to be the main replica, this one's number,
            from 1. The lowest counts.
        vocabulary: How many rows of a `padded` tensor are real, if its model knows.
    """

    key: str
    global_shape: tuple[int, ...]
    box: Box
    stacked_axes: int
    tensor: torch.Tensor
    owner: torch.Tensor
    replica_id: tuple[int, ...]
    padded: bool
    stage: int = 0
    vocabulary: int | None = None

    def unstacked(self) -> tuple[tuple[int, ...], Box, torch.Tensor]:
        """The whole shape, the box and the tensor, without the stacked axes."""
        stacked = self.stacked_axes
        box = Box(self.box.offset[stacked:], self.box.shape[stacked:])
        return self.global_shape[stacked:], box, self.tensor[(0,) * stacked]
