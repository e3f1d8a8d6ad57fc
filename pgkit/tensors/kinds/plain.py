"""The state of torch's Adam, and of SGD."""

from collections.abc import Mapping

import torch
from torch import Tensor

from pgkit.models.host import HOST
from pgkit.tensors.kinds.kind import Group, StateKind, Zeros

ADAM_MOMENTS = ("exp_avg", "exp_avg_sq")


class AdamState(StateKind):
    """It counts steps for each tensor, and not those in which the tensor had no gradient."""

    @classmethod
    def describes(cls, optimizer: object) -> bool:
        return isinstance(optimizer, torch.optim.Adam | torch.optim.AdamW)

    def moments(self, stepped: Tensor, group: Group, zeros: Zeros) -> dict[str, Tensor]:
        names = [*ADAM_MOMENTS, *(["max_exp_avg_sq"] if group.get("amsgrad") else [])]
        if "step" not in (state := self.optimizer.state[stepped]):
            step = torch.zeros((), device=HOST)
            state["step"] = zeros(step) if group.get("fused") or group.get("capturable") else step
        return self.zeroed(stepped, names, zeros)

    def set_step_counts(self, group: Group, count: int, counts: Mapping[Tensor, int]) -> None:
        for stepped, own in counts.items():
            state = self.optimizer.state.get(stepped, {})
            if "step" in state and (group.get("fused") or group.get("capturable")):
                state["step"].fill_(own)  # if it is offloaded, only this one comes back
            elif "step" in state:
                state["step"] = torch.full_like(state["step"], own)


class SGDState(StateKind):
    @classmethod
    def describes(cls, optimizer: object) -> bool:
        return isinstance(optimizer, torch.optim.SGD) or type(optimizer).__name__ == "FusedSGD"

    def moments(self, stepped: Tensor, group: Group, zeros: Zeros) -> dict[str, Tensor]:
        return self.zeroed(stepped, ["momentum_buffer"] if group["momentum"] else [], zeros)

    def first_step_differs(self, stepped: Tensor, group: Group) -> bool:
        return bool(group.get("dampening"))
