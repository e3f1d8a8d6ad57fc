"""Megatron's `HybridDeviceOptimizer`, which `optimizer_cpu_offload` builds.

It holds the parameter groups' settings. Other optimizers, on the host and on the device, hold the
state and step fp32 copies of its parameters. An fp32 one that stays on the device has no copy.
"""

from typing import Any

import torch
from megatron.core.optimizer.cpu_offloading import HybridDeviceOptimizer
from torch import Tensor

from pgkit.upstream.megatron.versions import MEGATRON

OFFLOADS_ONLY_PRECISION_AWARE = MEGATRON >= (0, 21)  # and so only Adam
# It keeps these among each group's settings.
PLACEMENT_SETTINGS = {"offload_fraction", "cpu_optimizer_cls", "gpu_optimizer_cls"}
PLACEMENT_SETTINGS |= {"pin_cpu_grads", "pin_cpu_params", "overlap_cpu_optimizer_d2h_h2d"}


def is_hybrid(optimizer: object) -> bool:
    return isinstance(optimizer, HybridDeviceOptimizer)


def owners_of(hybrid: Any) -> dict[Tensor, tuple[torch.optim.Optimizer, dict[str, Any], Tensor]]:
    """For each parameter: the optimizer that steps it, its group there, and what that steps."""
    return {
        hybrid.inner_param_to_orig_param[copy]: (owner, group, copy)
        for owner in hybrid.sub_optimizers
        for group in owner.param_groups
        for copy in group["params"]
    }


def device_copies(optimizer: Any) -> list[Tensor]:
    """The fp32 copies that it keeps on the device. Another optimizer has none."""
    if not is_hybrid(optimizer):
        return []
    on_host = optimizer.gpu_params_map_cpu_copy
    return [copy for own, copy in optimizer.param_to_fp32_param.items() if own not in on_host]
