"""Let Megatron's distributed optimizer save and load its state when it wraps torch's Adam.

It does so on a CPU, with no Transformer Engine or Apex, and when it offloads to the host. That Adam
keeps a step count with each parameter, where the others keep one with each group.
tests/upstream/test_resuming.py fails when upstream no longer needs one of these.
"""

import functools
from typing import Any

import torch
from megatron.core.optimizer import DistributedOptimizer, distrib_optimizer
from megatron.core.optimizer.cpu_offloading import HybridDeviceOptimizer
from torch import Tensor

from pgkit.upstream.bindings import Bindings, Change
from pgkit.upstream.megatron.versions import MEGATRON


def state_before_the_first_step() -> list[Change]:
    """`state_dict` fails where no parameter has a count, and every load begins by calling it."""
    stock = DistributedOptimizer.state_dict

    @functools.wraps(stock)
    def state_dict(self: DistributedOptimizer) -> object:
        if distrib_optimizer.HAVE_APEX_OR_TE or any(self.optimizer.state.values()):
            return stock(self)
        unstepped = self.optimizer.state_dict() | {"state": {0: {"step": torch.zeros(())}}}
        with Bindings((self.optimizer, {"state_dict": lambda: unstepped})):
            return stock(self)

    return [(DistributedOptimizer, {"state_dict": state_dict})]


def a_step_count_for_each_parameter() -> list[Change]:
    """A load gives all parameters one tensor for it, which each of them then raises in a step."""
    stock = DistributedOptimizer.load_state_dict

    @functools.wraps(stock)
    def load_state_dict(self: DistributedOptimizer, state_dict: dict[str, Any]) -> None:
        if distrib_optimizer.HAVE_APEX_OR_TE or self.ddp_config.use_megatron_fsdp:
            stock(self, state_dict)
            return
        is_fresh = not self.optimizer.state
        stock(self, state_dict)
        for group in self.optimizer.param_groups:
            group.pop("step", None)  # torch would never raise this one
        for state in self.optimizer.state.values():
            state["step"] = state["step"].clone()
            if is_fresh and "param_state" not in state_dict:  # Megatron leaves them uninitialised
                for name in state.keys() & {"exp_avg", "exp_avg_sq"}:
                    state[name].zero_()

    return [(DistributedOptimizer, {"load_state_dict": load_state_dict})]


def moments_without_the_step_count() -> list[Change]:
    """Before 0.21, loading a parameter's moments fails for want of a count, or puts back the one
    from before the load. And the offloading optimizer goes on from its old copy of the weight."""
    stock = DistributedOptimizer._set_main_param_and_optimizer_states

    @torch.no_grad()  # an fp32 model's shards are views of its parameters
    def set_states(self: DistributedOptimizer, parameter: Tensor, tensors: dict[str, Any]) -> None:
        group, place = self.model_param_group_index_map[parameter]
        stepped = self.optimizer.param_groups[group]["params"][place]
        state = self.optimizer.state.get(stepped, {})
        kept = {"step": state["step"]} if "step" in state else {}
        if isinstance(self.optimizer, HybridDeviceOptimizer):
            kept["master_param"] = tensors["param"]
            self.optimizer.param_to_inner_param[stepped].copy_(tensors["param"])
            stepped.copy_(tensors["param"])  # it made its state by a step on random gradients
        stock(self, parameter, tensors | kept)

    changes = {"_set_main_param_and_optimizer_states": set_states}
    return [(DistributedOptimizer, changes)] if MEGATRON < (0, 21) else []


def offloading_fp32_shards() -> list[Change]:
    """Before 0.20, the offloading optimizer cannot take an fp32 model's shards, which are no
    leaves of autograd. Nor can it load the state of any shard that it need not cast to fp32."""
    stock = DistributedOptimizer._build_model_and_main_param_groups

    def build_groups(ranges: object, places: object, groups: list[Any], config: Any) -> object:
        built = stock(ranges, places, groups, config)
        fp32_shards = built[3] if config.optimizer_cpu_offload else []
        for shards, group in zip(fp32_shards, groups, strict=False):
            for place, shard in enumerate(shards):  # they come first in their group
                shards[place] = group["orig_group"]["params"][place] = shard.detach()
                vars(shards[place]).update(vars(shard))
        return built

    def update_casts(self: HybridDeviceOptimizer) -> None:
        for parameter, cast in self.param_to_fp32_param.items():
            if parameter in self.state:
                cast.data.copy_(self.state[parameter]["master_param"])

    changes: list[Change] = [
        (DistributedOptimizer, {"_build_model_and_main_param_groups": staticmethod(build_groups)}),
        (HybridDeviceOptimizer, {"_update_fp32_params_by_new_state": update_casts}),
    ]
    return changes if MEGATRON < (0, 20) else []


def fp32_shards_that_stay_on_the_gpu() -> list[Change]:
    """Before 0.21, with `use_precision_aware_optimizer`, the offloading optimizer hands gradients
    only to the shards that it moves or casts. The others are never trained, and have no state."""
    stock = HybridDeviceOptimizer._set_sub_optimizer_grads

    def set_grads(self: HybridDeviceOptimizer) -> None:
        stock(self)
        for shard, stepped in self.param_to_inner_param.items():
            if stepped is shard and (grad := getattr(shard, "decoupled_grad", None)) is not None:
                shard.grad = grad.to(shard.dtype)

    changes = {"_set_sub_optimizer_grads": set_grads}
    return [(HybridDeviceOptimizer, changes)] if MEGATRON < (0, 21) else []


def resumable_optimizer() -> list[Change]:
    return [
        *state_before_the_first_step(),
        *a_step_count_for_each_parameter(),
        *moments_without_the_step_count(),
        *offloading_fp32_shards(),
        *fp32_shards_that_stay_on_the_gpu(),
    ]
