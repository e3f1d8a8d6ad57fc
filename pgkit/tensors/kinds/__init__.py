"""The kinds of torch optimizer whose state pgkit can read and write, each in a file of its own."""

import torch

from pgkit.tensors.kinds.fused_adam import FusedAdamState
from pgkit.tensors.kinds.hybrid import HybridState
from pgkit.tensors.kinds.kind import StateKind
from pgkit.tensors.kinds.muon import MuonState
from pgkit.tensors.kinds.plain import AdamState, SGDState
from pgkit.upstream.megatron.hybrid import is_hybrid

# The first that describes an optimizer counts.
_KINDS: tuple[type[StateKind], ...] = (
    AdamState,
    FusedAdamState,
    SGDState,
    MuonState,
)


def kind_of(optimizer: torch.optim.Optimizer) -> StateKind:
    """An unknown optimizer's weights can be set. Only asking for its moments raises."""
    if is_hybrid(optimizer):
        return HybridState(optimizer, kind_of)
    return next((kind for kind in _KINDS if kind.describes(optimizer)), StateKind)(optimizer)
