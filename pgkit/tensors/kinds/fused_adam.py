"""The state of Transformer Engine's `FusedAdam`, which chooses its own dtypes and may hold master
weights. Apex's, and the library's before 1.13, have none of the methods that are called here."""

import inspect
from collections.abc import Mapping

import torch
from torch import Tensor

from pgkit.errors import ConfigError
from pgkit.models.record import optimizer_record
from pgkit.tensors.coded import Remainders, Scaled
from pgkit.tensors.fsdp import local
from pgkit.tensors.kinds.kind import Group, StateKind, Zeros
from pgkit.tensors.kinds.plain import ADAM_MOMENTS
from pgkit.upstream.megatron.optimizers import state_scales

_MASTER = "master_param"


class FusedAdamState(StateKind):
    """It counts steps for each group."""

    @classmethod
    def describes(cls, optimizer: object) -> bool:
        return type(optimizer).__name__ == "FusedAdam"

    def moments(self, stepped: Tensor, group: Group, zeros: Zeros) -> dict[str, Tensor]:
        for name in ADAM_MOMENTS:
            if (dtype := getattr(self.optimizer, f"{name}_dtype", torch.float32)).itemsize < 2:
                raise _refusal(f"{name}_dtype={dtype}", "Use 16 or 32 bits")
        if not self.optimizer.state[stepped]:
            self._make_state(stepped)
            for made in (self.optimizer.state[stepped], state_scales(self.optimizer, stepped)):
                made.update({name: zeros(first).copy_(first) for name, first in made.items()})
        return {name: self._values(stepped, name) for name in ADAM_MOMENTS}

    def own_master(self, stepped: Tensor) -> Tensor | None:
        if not self._keeps_master(stepped):
            return None
        if not hasattr(self.optimizer, "initialize_state"):
            raise _refusal("master_weights", "Use that of Transformer Engine 1.13 or later")
        return self._values(stepped, _MASTER) if self.optimizer.state.get(stepped) else None

    def first_step_differs(self, stepped: Tensor, group: Group) -> bool:
        """That step copies the master weights from the weights of then."""
        return self._keeps_master(stepped)

    def set_step_counts(self, group: Group, count: int, counts: Mapping[Tensor, int]) -> None:
        group["step"] = count

    def written(self) -> None:
        optimizer_record(self.optimizer).finish_write()

    def _keeps_master(self, stepped: Tensor) -> bool:
        """An fp32 parameter is its own master, even if the state has a copy."""
        return getattr(self.optimizer, "master_weights", False) and stepped.dtype != torch.float32

    def _make_state(self, stepped: Tensor) -> None:
        """As its first step would, on the device of `stepped`."""
        adam = self.optimizer
        if not hasattr(adam, "initialize_state"):
            for name in ADAM_MOMENTS:
                adam.state[stepped][name] = torch.zeros_like(stepped, dtype=torch.float32)
        elif "store_param_remainders" in inspect.signature(adam.initialize_state).parameters:  # 2.1
            remainders = adam.store_param_remainders and stepped.dtype == torch.bfloat16
            adam.initialize_state(stepped, store_param_remainders=remainders)
        else:
            adam.initialize_state(stepped)

    def _values(self, stepped: Tensor, name: str) -> Tensor:
        stored: Tensor = local(self.optimizer.state[stepped][name])
        if stored.dtype == torch.int16:
            return Remainders(stored, local(stepped)).as_tensor()
        if stored.dtype == torch.float16 and (scales := state_scales(self.optimizer, stepped)):
            return Scaled(stored, scales[name], optimizer_record(self.optimizer)).as_tensor()
        return stored


def _refusal(setting: str, fix: str) -> ConfigError:
    return ConfigError(
        f"pgkit cannot map the state of a FusedAdam with {setting}. {fix}, or leave the optimizer "
        "out and keep its state_dict() yourself."
    )
