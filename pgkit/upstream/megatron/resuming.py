"""Let Megatron's distributed optimizer save and load its state when it wraps torch's Adam.

It does so on a CPU, with no Transformer Engine or Apex, and when it offloads to the host. That Adam
keeps a step count with each parameter, where the others keep one with each group.
tests/upstream/test_resuming.py fails when upstream no longer needs one of these.

Two more serve `FusedAdam`: its step count under offloading, and checkpoints from outside
`replace_mpu()`.
"""

import functools
from typing import Any

import torch
from megatron.core.dist_checkpointing.dict_utils import (
    dict_list_map_outplace,
    extract_matching_values,
    merge,
    nested_values,
)
from megatron.core.dist_checkpointing.mapping import ShardedObject
from megatron.core.optimizer import DistributedOptimizer, distrib_optimizer
from torch import Tensor

from pgkit.upstream.bindings import Change, temporarily
from pgkit.upstream.patches import Feature, Scope, find, patch, under, wrapping

_DISTRIBUTED = ".optimizer:DistributedOptimizer"
_HYBRID = ".optimizer.cpu_offloading:HybridDeviceOptimizer"
_HAS_KERNELS = ".optimizer.distrib_optimizer:HAVE_APEX_OR_TE"
_LOADER = ".dist_checkpointing.strategies.torch:TorchDistLoadShardedStrategy"
_SAVING = Feature(under(_DISTRIBUTED, ".state_dict", ".load_state_dict"))
_OFFLOADING = Feature((f"{_HYBRID}.__init__",))


@wrapping(
    "glue", Scope.ACTIVATE, f"{_DISTRIBUTED}.state_dict", uses=(_HAS_KERNELS,), needed_by=_SAVING
)
def state_before_the_first_step(stock: Any) -> object:
    """Starts torch's Adam from a step count of 0. `state_dict` fails where no parameter has a
    count, and every load begins by calling it."""

    @functools.wraps(stock)
    def state_dict(self: DistributedOptimizer) -> object:
        if distrib_optimizer.HAVE_APEX_OR_TE or any(self.optimizer.state.values()):
            return stock(self)
        unstepped = self.optimizer.state_dict() | {"state": {0: {"step": torch.zeros(())}}}
        with temporarily(self.optimizer, state_dict=lambda: unstepped):
            return stock(self)

    return state_dict


@wrapping(
    "glue",
    Scope.ACTIVATE,
    f"{_DISTRIBUTED}.load_state_dict",
    uses=(_HAS_KERNELS,),
    needed_by=_SAVING,
)
def a_step_count_for_each_parameter(stock: Any) -> object:
    """Gives each parameter its own step count. A load gives them all one tensor, which each of them
    would raise in a step."""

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

    return load_state_dict


@wrapping(
    "glue",
    Scope.ACTIVATE,
    f"{_HYBRID}._sync_hdo_param_groups_to_sub_optimizers",
    before=(0, 21),
    needed_by=_OFFLOADING,
)
def a_loaded_step_count_goes_on(stock: Any) -> object:
    """Hands a loaded step count to the offloading optimizer's `FusedAdam` only once. Megatron would
    do so before every step, so the count, and with it the bias correction, would stand still."""

    @functools.wraps(stock)
    def sync_groups(self: Any) -> None:
        stock(self)
        for group in self.param_groups:
            group.pop("step", None)

    return sync_groups


@wrapping(
    "glue",
    Scope.ACTIVATE,
    f"{_DISTRIBUTED}._set_main_param_and_optimizer_states",
    uses=(_HYBRID,),
    before=(0, 21),
    needed_by=_SAVING,
)
def moments_without_the_step_count(stock: Any) -> object:
    """Keeps the step count when moments are loaded, which Megatron loses, and updates the
    offloading optimizer's copy of the weights."""

    @torch.no_grad()  # an fp32 model's shards are views of its parameters
    def set_states(self: DistributedOptimizer, parameter: Tensor, tensors: dict[str, Any]) -> None:
        group, place = self.model_param_group_index_map[parameter]
        stepped = self.optimizer.param_groups[group]["params"][place]
        state = self.optimizer.state.get(stepped, {})
        kept = {"step": state["step"]} if "step" in state else {}
        if isinstance(self.optimizer, find(_HYBRID)):
            kept["master_param"] = tensors["param"]
            self.optimizer.param_to_inner_param[stepped].copy_(tensors["param"])
            stepped.copy_(tensors["param"])  # it made its state by a step on random gradients
        stock(self, parameter, tensors | kept)

    return set_states


@patch(
    "glue",
    Scope.ACTIVATE,
    f"{_DISTRIBUTED}._build_model_and_main_param_groups",
    f"{_HYBRID}._update_fp32_params_by_new_state",
    before=(0, 20),
    needed_by=_OFFLOADING,
)
def offloading_fp32_shards() -> list[Change]:
    """Detaches an fp32 model's shards, and loads their state without a cast. The offloading
    optimizer fails on both."""
    stock = DistributedOptimizer._build_model_and_main_param_groups

    def build_groups(ranges: object, places: object, groups: list[Any], config: Any) -> object:
        built = stock(ranges, places, groups, config)
        fp32_shards = built[3] if config.optimizer_cpu_offload else []
        for shards, group in zip(fp32_shards, groups, strict=False):
            for place, shard in enumerate(shards):  # they come first in their group
                shards[place] = group["orig_group"]["params"][place] = shard.detach().view(-1)
                vars(shards[place]).update(vars(shard))
        return built

    def update_casts(self: Any) -> None:
        for parameter, cast in self.param_to_fp32_param.items():
            if parameter in self.state:
                cast.data.copy_(self.state[parameter]["master_param"])

    return [
        (DistributedOptimizer, {"_build_model_and_main_param_groups": staticmethod(build_groups)}),
        (find(_HYBRID), {"_update_fp32_params_by_new_state": update_casts}),
    ]


@wrapping(
    "glue",
    Scope.ACTIVATE,
    f"{_HYBRID}._set_sub_optimizer_grads",
    before=(0, 21),
    needed_by=_OFFLOADING,
)
def fp32_shards_that_stay_on_the_gpu(stock: Any) -> object:
    """Hands gradients to the fp32 shards that the offloading optimizer keeps on the GPU. With
    `use_precision_aware_optimizer` they would never be trained."""

    def set_grads(self: Any) -> None:
        stock(self)
        for shard, stepped in self.param_to_inner_param.items():
            if stepped is shard and (grad := getattr(shard, "decoupled_grad", None)) is not None:
                shard.grad = grad.to(shard.dtype)

    return set_grads


@wrapping(
    "emulation",
    Scope.NO_GPU,
    f"{_LOADER}.load",
    uses=(f"{_LOADER}.load_sharded_metadata",),
    needed_by=Feature(),
)
def checkpoints_without_extra_state(stock: Any) -> object:
    """Does without an empty `_extra_state` that a checkpoint lacks. Beside Transformer Engine even
    the local layer spec ends in that library's norm, which has one, and torch's norm does not."""

    @functools.wraps(stock)
    def load(self: Any, sharded_state_dict: Any, checkpoint_dir: Any, *args: Any, **kw: Any) -> Any:
        if not any(map(_is_empty_extra_state, nested_values(sharded_state_dict))):
            return stock(self, sharded_state_dict, checkpoint_dir, *args, **kw)
        stored = self.load_sharded_metadata(checkpoint_dir)
        absent, rest = extract_matching_values(
            sharded_state_dict, lambda v: _is_empty_extra_state(v) and v.unique_key not in stored
        )
        loaded = stock(self, rest if absent else sharded_state_dict, checkpoint_dir, *args, **kw)
        return merge(loaded, dict_list_map_outplace(lambda each: each.data, absent))

    return load


def _is_empty_extra_state(value: Any) -> bool:
    is_extra = isinstance(value, ShardedObject) and value.key.endswith("_extra_state")
    return bool(is_extra and torch.is_tensor(value.data) and not value.data.numel())
