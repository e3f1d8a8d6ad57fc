"""With no GPU, let Megatron's offloading optimizer tell the host from the device.

It sorts tensors by `is_cuda`. So pinned tensors count as the host's, and all others as the GPU's,
for that optimizer and for the user's code. The rest of Megatron would pick CUDA's kernels.
"""

import functools
import sys
from collections.abc import Callable

import torch
from megatron.core.optimizer.cpu_offloading import HybridDeviceOptimizer
from torch import Tensor

from pgkit.emulation.no_gpu import is_program
from pgkit.upstream.bindings import Bindings

_MARK = "_pgkit_pinned"


def _is_cuda(tensor: Tensor) -> bool:
    caller = sys._getframe(1)
    module = str(caller.f_globals.get("__name__"))
    own = is_program(caller) and not module.startswith("megatron.")
    asks = own or module == HybridDeviceOptimizer.__module__
    return asks and tensor.is_cpu and not hasattr(tensor, _MARK)


def _pin_memory(tensor: Tensor, device: object = None) -> Tensor:
    setattr(pinned := tensor.clone(), _MARK, True)
    return pinned


def _keeping_the_mark(derive: Callable[..., Tensor]) -> Callable[..., Tensor]:
    @functools.wraps(derive)
    def derived(input: Tensor, *args: object, **kwargs: object) -> Tensor:
        result = derive(input, *args, **kwargs)
        if hasattr(input, _MARK):
            setattr(result, _MARK, True)
        return result

    return derived


def stand_ins() -> Bindings:
    stock = HybridDeviceOptimizer._get_sub_optimizer_param_groups
    casts = {
        name: _keeping_the_mark(getattr(Tensor, name)) for name in ("detach", "clone", "float")
    }

    def sort_parameters(*args: object, **kwargs: object) -> object:
        with Bindings((Tensor, casts)):
            return stock(*args, **kwargs)

    return Bindings(
        (Tensor, {"is_cuda": property(_is_cuda), "pin_memory": _pin_memory}),
        (torch, {"zeros_like": _keeping_the_mark(torch.zeros_like)}),
        (HybridDeviceOptimizer, {"_get_sub_optimizer_param_groups": sort_parameters}),
    )
