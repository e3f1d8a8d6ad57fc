"""With no GPU, let Megatron's offloading optimizer tell the host from the device.

It sorts tensors by `is_cuda`. So pinned tensors count as the host's, and all others as the GPU's,
for that optimizer and for the user's code. The rest of Megatron would pick CUDA's kernels.
"""

import functools
import sys
from collections.abc import Callable

import torch
from torch import Tensor

from pgkit.emulation.no_gpu import is_program
from pgkit.upstream.bindings import Change
from pgkit.upstream.patches import Feature, Scope, find, patch, under

_PINNED = "_pgkit_pinned"
_OFFLOADING = ".optimizer.cpu_offloading:HybridDeviceOptimizer"


def _is_cuda(tensor: Tensor) -> bool:
    caller = sys._getframe(1)
    module = str(caller.f_globals.get("__name__"))
    own = is_program(caller) and not module.startswith("megatron.")
    asks = own or module.startswith("megatron.core.optimizer.cpu_offloading.")
    return asks and tensor.is_cpu and not hasattr(tensor, _PINNED)


def _pin_memory(tensor: Tensor, device: object = None) -> Tensor:
    setattr(pinned := tensor.clone(), _PINNED, True)
    return pinned


def _staying_pinned(derive: Callable[..., Tensor]) -> Callable[..., Tensor]:
    @functools.wraps(derive)
    def derived(input: Tensor, *args: object, **kwargs: object) -> Tensor:
        result = derive(input, *args, **kwargs)
        if hasattr(input, _PINNED):
            setattr(result, _PINNED, True)
        return result

    return derived


@patch(
    "emulation",
    Scope.NO_GPU,
    *under("torch:", "Tensor.is_cuda", "Tensor.pin_memory", "zeros_like"),
    f"{_OFFLOADING}._get_sub_optimizer_param_groups",
    needed_by=Feature((f"{_OFFLOADING}.__init__",)),
)
def host_and_device() -> list[Change]:
    """Makes `is_cuda` true for the user's code and Megatron's offloading optimizer, unless the
    tensor is pinned."""
    stock = find(_OFFLOADING)._get_sub_optimizer_param_groups
    casts = {name: _staying_pinned(getattr(Tensor, name)) for name in ("detach", "clone", "float")}

    def sort_parameters(*args: object, **kwargs: object) -> object:
        with host_and_device.apply((Tensor, casts)):
            return stock(*args, **kwargs)

    return [
        (Tensor, {"is_cuda": property(_is_cuda), "pin_memory": _pin_memory}),
        (torch, {"zeros_like": _staying_pinned(torch.zeros_like)}),
        (find(_OFFLOADING), {"_get_sub_optimizer_param_groups": sort_parameters}),
    ]
