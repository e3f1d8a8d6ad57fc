"""The state of Megatron's Muon, which is one momentum for each matrix and no step count."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from pgkit.tensors.kinds.kind import Group, StateKind, Zeros


class MuonState(StateKind):
    @classmethod
    def describes(cls, optimizer: object) -> bool:
        return type(optimizer).__name__ == "TensorParallelMuon"

    def moments(self, stepped: Tensor, group: Group, zeros: Zeros) -> dict[str, Tensor]:
        return self.zeroed(stepped, ["momentum_buffer"], zeros)


def are_muons(settings: Mapping[str, Any]) -> bool:
    """Whether merged settings came from Muon. SGD has a momentum too, but also a dampening or, on
    the host, a setting of the offloading optimizer."""
    groups = (group["settings"] for group in settings["groups"])
    of_sgd = {"dampening", "param_update_in_fp32"}
    return any("momentum" in group and of_sgd.isdisjoint(group) for group in groups)
