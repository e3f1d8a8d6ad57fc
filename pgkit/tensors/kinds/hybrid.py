"""The state of the optimizer that `optimizer_cpu_offload` builds, which others hold for it."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from pgkit.tensors.kinds.kind import Group, StateKind, Zeros
from pgkit.upstream.megatron.hybrid import owners_of


class HybridState(StateKind):
    """`kind_of` gives the kind of each optimizer inside it."""

    def __init__(self, optimizer: Any, kind_of: Callable[[Any], StateKind]) -> None:
        super().__init__(optimizer)
        self._kind_of = kind_of

    @functools.cached_property
    def _owners(self) -> dict[Tensor, tuple[torch.optim.Optimizer, Group, Tensor]]:
        return owners_of(self.optimizer)

    def moments(self, stepped: Tensor, group: Group, zeros: Zeros) -> dict[str, Tensor]:
        owner, _, copy = self._owners[stepped]
        on_host = owner is not self.optimizer.gpu_optimizer
        moments = self._kind_of(owner).moments(copy, group, torch.zeros_like if on_host else zeros)
        # As each of its steps does, for Megatron's own saves and for an offload.
        self.optimizer.state[stepped] = owner.state[copy]
        self.optimizer.state[stepped]["master_param"] = copy
        return moments

    def own_master(self, stepped: Tensor) -> Tensor | None:
        *_, copy = self._owners[stepped]
        return None if copy is stepped else copy

    def step_count(self, stepped: Tensor, group: Group) -> Tensor | int:
        owner, own_group, copy = self._owners[stepped]
        return self._kind_of(owner).step_count(copy, own_group)

    def set_step_counts(self, group: Group, count: int, counts: Mapping[Tensor, int]) -> None:
        if "step" in group:  # a step begins by handing it to the others
            group["step"] = count
        for stepped in group["params"]:
            owner, own_group, copy = self._owners[stepped]
            own = {copy: counts[stepped]} if stepped in counts else {}
            self._kind_of(owner).set_step_counts(own_group, count, own)

    @torch.no_grad()
    def written(self) -> None:
        """An fp32 tensor is its own master, and the host steps a copy of it."""
        for stepped, (*_, copy) in self._owners.items():
            if stepped.dtype == copy.dtype and copy is not stepped:
                copy.copy_(stepped)
