"""What a save would lose: replicas that differ, and parameters that nothing declares."""

import math
from collections.abc import Iterable, Mapping, Sequence

import torch

from pgkit.checkpoint.contents import Contents
from pgkit.checkpoint.fingerprint import fingerprint
from pgkit.errors import listed
from pgkit.tensors.box import Box
from pgkit.tensors.fsdp import is_distributed
from pgkit.tensors.shard import Shard
from pgkit.upstream.torch.copies import to_host

Samples = dict[tuple[str, Box], str]

_SAMPLED_ELEMENTS = 4096


def sample_parameters(shards: Iterable[Shard]) -> Samples:
    """A checksum of a grid of each one's elements.

    Buffers, such as running means, may differ, but a whole pipeline stage's is not lost in silence.
    """
    sampled = [s for s in shards if s.stage or _is_weight(s.owner)]
    grids = to_host(_grid(shard.tensor).contiguous() for shard in sampled)
    return {(s.key, s.box): fingerprint(g) for s, g in zip(sampled, grids, strict=True)}


def _is_weight(tensor: torch.Tensor) -> bool:
    return type(tensor) is torch.nn.Parameter or is_distributed(tensor)


def _grid(tensor: torch.Tensor) -> torch.Tensor:
    if tensor.numel() <= _SAMPLED_ELEMENTS:
        return tensor
    side = _SAMPLED_ELEMENTS ** (1 / sum(length > 1 for length in tensor.shape))
    return tensor[tuple(slice(None, None, math.ceil(length / side)) for length in tensor.shape)]


def undeclared_parameters(contents: Contents) -> list[str]:
    """A frozen one may be left out on purpose, as when only adapters are saved."""
    return [name for _, name, parameter in contents.undeclared() if parameter.requires_grad]


def data_loss_warnings(
    samples: Sequence[Mapping[tuple[str, Box], str]], undeclared: Iterable[str]
) -> list[str]:
    """Warnings, out of all members' findings. A refusal would lose the rest of the run too."""
    first: Samples = {}
    differing = {
        part[0]
        for own in samples
        for part, sample in own.items()
        if first.setdefault(part, sample) != sample
    }
    found = []
    if differing:
        found.append(
            f"Ranks hold different values of {listed(sorted(differing))}, and only one rank's were "
            "saved. Start replicas from the same values. Mark a parameter that is split with "
            "tensor_model_parallel and partition_dim, and an expert's with allreduce=False."
        )
    if names := sorted(set(undeclared)):
        found.append(
            f"The model's sharded_state_dict() leaves out {listed(names)}, which was not saved. "
            "Declare it there, or move it into a submodule of a layer."
        )
    return found
