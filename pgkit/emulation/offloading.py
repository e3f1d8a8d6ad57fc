"""Let Megatron's offloading optimizer tell two sides apart on a CPU: the host's tensors are the
pinned ones."""

import functools
from collections.abc import Callable
from typing import Any

from torch import Tensor

from pgkit.upstream.patches import Feature, Scope, under, wrapping

_PINNED = "_pgkit_pinned"
_HYBRID = ".optimizer.cpu_offloading:HybridDeviceOptimizer"
_CASTS = ("detach", "clone", "float")


def is_pinned(tensor: Tensor) -> bool:
    return hasattr(tensor, _PINNED)


def pin_memory(tensor: Tensor, device: object = None) -> Tensor:
    setattr(pinned := tensor.clone(), _PINNED, True)
    return pinned


def staying_pinned(derive: Callable[..., Tensor]) -> Callable[..., Tensor]:
    @functools.wraps(derive)
    def derived(input: Tensor, *args: object, **kwargs: object) -> Tensor:
        result = derive(input, *args, **kwargs)
        if is_pinned(input):
            setattr(result, _PINNED, True)
        return result

    return derived


@wrapping(
    "emulation",
    Scope.CPU,
    f"{_HYBRID}._get_sub_optimizer_param_groups",
    uses=under("torch:Tensor.", "is_cuda", "pin_memory", *_CASTS),
    needed_by=Feature((f"{_HYBRID}.__init__",)),
)
def offloading_on_the_cpu(stock: Any) -> object:
    """Makes `is_cuda` true, unless a tensor is pinned, while the offloading optimizer sorts its
    parameters into the host's and the device's."""

    @functools.wraps(stock)
    def sort_parameters(*args: object, **kwargs: object) -> object:
        casts = {name: staying_pinned(getattr(Tensor, name)) for name in _CASTS}
        sides = {
            "is_cuda": property(lambda tensor: not is_pinned(tensor)),
            "pin_memory": pin_memory,
        }
        with offloading_on_the_cpu.apply((Tensor, sides | casts)):
            return stock(*args, **kwargs)

    return sort_parameters
