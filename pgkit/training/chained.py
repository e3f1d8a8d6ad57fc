"""Make the parts of Megatron's chained optimizer, on all ranks, take a step or skip it together.

The chain has a part for dense weights and one for experts. tests/training/test_optimizer.py shows
each of the faults below on the stock class.
"""

import logging
import math
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch
import torch.distributed as dist
from megatron.core.optimizer import ChainedOptimizer, DistributedOptimizer, MegatronOptimizer

from pgkit.errors import ConfigError
from pgkit.tensors.rank_state import KEY, make_first_state, prepare_load, rank_state
from pgkit.tensors.set_weights import SetWeights
from pgkit.upstream.bindings import temporarily
from pgkit.upstream.megatron.wrappers import inner_optimizers
from pgkit.upstream.patches import Patch, Scope, under

_log = logging.getLogger("pgkit.training")
_CHAIN = Patch(
    "unanimous_optimizer",
    "glue",
    Scope.OBJECT,
    "Gives `get_optimizer` a subclass whose parts share one loss scale and one verdict on a step.",
    (
        *under(
            ".optimizer:ChainedOptimizer.",
            "prepare_grads",
            "get_grad_norm",
            "step_with_ready_grads",
            "count_zeros",
        ),
        ".optimizer:MegatronOptimizer.get_grad_stats_parallel_group",
    ),
)


class UnanimousOptimizer(ChainedOptimizer):  # type: ignore[misc]
    """Megatron's chain, with one loss scale and one verdict on each step.

    Args:
        parts: The optimizers of a chain that has not stepped.
        members: All ranks that train the model.
        device: Where they do.
        check_for_nan: Skip a step whose gradients are not finite, even with no loss scale.
        activate: Makes the model's collection the active one.
    """

    def __init__(
        self,
        parts: list[MegatronOptimizer],
        members: dist.ProcessGroup,
        device: torch.device,
        check_for_nan: bool,
        activate: Callable[[], AbstractContextManager[object]],
    ) -> None:
        _CHAIN.require()
        super().__init__(parts)
        self._members, self._check_for_nan, self._activate = members, check_for_nan, activate
        self._device = device
        self._grad_norm: float | None = None
        self._set_weights: SetWeights | None = None
        # Each part would move a scale of its own, though the loss is scaled by the first one's.
        self._scaler = getattr(parts[0], "grad_scaler", None)
        if self._scaler is not None:
            for part in parts:
                part.grad_scaler = self._scaler

    def step(self, *args: object, **kwargs: object) -> object:
        try:
            with self._activate():
                self._set_weights = SetWeights(self)  # adopted after the wait for the norm
                return super().step(*args, **kwargs)
        finally:
            self._set_weights = None

    def state_dict(self) -> object:
        """It has this rank's master weights and moments, under the distributed optimizer too."""
        with self._activate(), self._without_empty_parts():
            state_dict = super().state_dict()
            for part, saved in self._distributed_parts(state_dict):
                saved[KEY] = rank_state(part, self._members.rank(), self._device)
            return state_dict

    def load_state_dict(self, state_dict: object) -> None:
        if isinstance(state_dict, dict) and 0 in state_dict:  # from `sharded_state_dict`
            with self._activate():
                super().load_state_dict(state_dict)
            return
        with self._activate(), self._without_empty_parts():
            parts, rank = self._distributed_parts(state_dict), self._members.rank()
            if parts and all(KEY in saved for _, saved in parts):
                for load in [prepare_load(*each, rank, self._device) for each in parts]:
                    load()
                return
            for part, saved in parts:
                if "param_state" not in saved:
                    make_first_state(part, self._device)
            super().load_state_dict(state_dict)

    def _without_empty_parts(self) -> AbstractContextManager[object]:
        """Megatron's fail in `state_dict`. There is one if only experts are trained."""
        parts = [part for part in self.chained_optimizers if inner_optimizers(part)]
        return temporarily(self, chained_optimizers=parts)

    def _distributed_parts(self, state_dict: Any) -> list[tuple[DistributedOptimizer, Any]]:
        """Each with its entry in `state_dict`."""
        parts = self.chained_optimizers
        if not any(isinstance(part, DistributedOptimizer) for part in parts):
            return []
        entries = [state_dict] if isinstance(state_dict, dict) else state_dict
        if len(entries) != len(parts) or not all("optimizer" in each for each in entries):
            raise ConfigError(
                "The state_dict() is that of another optimizer or layout. Save and load with "
                "pgkit.checkpoint, which crosses between them."
            )
        return list(zip(parts, entries, strict=True))

    def sharded_state_dict(self, *args: object, **kwargs: object) -> object:
        with self._activate():
            return super().sharded_state_dict(*args, **kwargs)

    def prepare_grads(self) -> bool:
        if self._set_weights is None:
            SetWeights(self).adopt()
        self._grad_norm = None
        if self._scaler is None:
            return bool(super().prepare_grads())
        # The scale must hold still until the last part has divided its gradients by it.
        changes = temporarily(self._scaler, update=lambda found_inf: None)
        for part in self.chained_optimizers:  # each asks this group whether any rank overflowed
            changes += temporarily(part, get_grad_stats_parallel_group=lambda: self._members)
        with changes:
            overflowed = bool(super().prepare_grads())
        self._scaler.update(overflowed)
        return overflowed

    def get_grad_norm(self) -> float:
        norm: float = super().get_grad_norm()
        self._grad_norm = norm
        return norm

    def step_with_ready_grads(self) -> bool:
        # Megatron applies the threshold only on ranks that hold some of the optimizer's state.
        threshold = getattr(self.config, "grad_norm_skip_threshold", math.inf)
        if self._check_for_nan or threshold < math.inf:
            norm = float(self.get_grad_norm() if self._grad_norm is None else self._grad_norm)
            if self._check_for_nan and not math.isfinite(norm):
                _log.warning("The gradient norm is %s, so the step is skipped.", norm)
                return False
            if norm > threshold:
                return False
        if self._set_weights:
            self._set_weights.adopt()
        return bool(super().step_with_ready_grads())

    def count_zeros(self) -> object:
        if hasattr(self.chained_optimizers[0], "expert_tp_group"):
            return super().count_zeros()
        # Without that group the chain takes experts for copies of those on TP rank 0.
        return sum(part.count_zeros() for part in self.chained_optimizers)
