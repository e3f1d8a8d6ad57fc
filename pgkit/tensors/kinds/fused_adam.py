"""The state of Transformer Engine's `FusedAdam`, which chooses its own dtypes and may hold master
weights. Apex's, and the library's before 1.13, have none of the methods that are called here."""

import inspect
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from pgkit.errors import ConfigError
from pgkit.tensors.kinds.kind import Group, StateKind, Zeros
from pgkit.tensors.kinds.plain import ADAM_MOMENTS

_MASTER = "master_param"
_UNSCALED = (torch.float32, torch.bfloat16)


class FusedAdamState(StateKind):
    """It counts steps for each group."""

    @classmethod
    def describes(cls, optimizer: object) -> bool:
        return type(optimizer).__name__ == "FusedAdam"

    def moments(self, stepped: Tensor, group: Group, zeros: Zeros) -> dict[str, Tensor]:
        require_plain_state(self.optimizer, stepped)
        if not (state := self.optimizer.state[stepped]):
            for name, first in first_state(self.optimizer, stepped).items():
                state[name] = zeros(first).copy_(first)
        return self.zeroed(stepped, ADAM_MOMENTS, zeros)

    def own_master(self, stepped: Tensor) -> Tensor | None:
        adam = self.optimizer
        unmade = hasattr(adam, "initialize_state") and not adam.state.get(stepped)
        if unmade or not keeps_master(adam, stepped):
            return None
        _require_whole_master(adam, stepped)
        master: Tensor = adam.get_unscaled_state(stepped, _MASTER)
        return master

    def first_step_differs(self, stepped: Tensor, group: Group) -> bool:
        """That step copies the master weights from the weights of then."""
        return keeps_master(self.optimizer, stepped)

    def set_step_counts(self, group: Group, count: int, counts: Mapping[Tensor, int]) -> None:
        group["step"] = count


def first_state(adam: Any, parameter: Tensor) -> dict[str, Tensor]:
    """Have it make the state that its first step would, on the device of `parameter`."""
    if not hasattr(adam, "initialize_state"):
        names = ("exp_avg", "exp_avg_sq")
        return {name: torch.zeros_like(parameter, dtype=torch.float32) for name in names}
    if "store_param_remainders" in inspect.signature(adam.initialize_state).parameters:  # from 2.1
        adam.initialize_state(parameter, store_param_remainders=False)
    else:
        adam.initialize_state(parameter)
    return dict(adam.state[parameter])


def keeps_master(optimizer: object, parameter: Tensor) -> bool:
    """An fp32 parameter is its own master, even if the state has a copy."""
    return bool(getattr(optimizer, "master_weights", False)) and parameter.dtype != torch.float32


def require_plain_state(adam: Any, parameter: Tensor) -> None:
    """Refuse a state whose tensors do not hold its values."""
    for name in ("exp_avg_dtype", "exp_avg_sq_dtype"):
        if (dtype := getattr(adam, name, torch.float32)) not in _UNSCALED:
            raise _refusal(f"{name}={dtype}", "Use torch.float32 or torch.bfloat16")
    if keeps_master(adam, parameter):
        _require_whole_master(adam, parameter)


def _require_whole_master(adam: Any, parameter: Tensor) -> None:
    if not hasattr(adam, "get_unscaled_state"):
        raise _refusal("master_weights", "Use that of Transformer Engine 1.13 or later")
    if adam.master_weight_dtype != torch.float32:
        raise _refusal(f"master_weight_dtype={adam.master_weight_dtype}", "Use torch.float32")
    if getattr(adam, "store_param_remainders", False) and parameter.dtype == torch.bfloat16:
        raise _refusal("store_param_remainders=True", "Turn it off")


def _refusal(setting: str, fix: str) -> ConfigError:
    return ConfigError(
        f"pgkit cannot map the state of a FusedAdam with {setting}. {fix}, or leave the optimizer "
        "out and keep its state_dict() yourself."
    )
