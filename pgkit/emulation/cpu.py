"""Make Megatron's CUDA calls land on the CPU.

Names are rebound, rather than intercepted by a `TorchFunctionMode`, because a mode holds for one
thread, is off during backward (where recompute runs forward code), and taxes every operation.
"""

import contextlib
import functools
import logging
import sys
import time
from collections.abc import Callable
from typing import Any, Self

import torch
import torch.distributed as dist
from megatron.core.fusions.fused_softmax import FusedScaleMaskSoftmax
from megatron.core.inference import communication_utils
from megatron.core.inference.contexts.dynamic_context import DynamicInferenceContext
from megatron.core.models.common.embeddings import YarnRotaryEmbedding
from megatron.core.tensor_parallel import random as megatron_random
from megatron.core.transformer.moe import token_dispatcher
from megatron.core.transformer.moe.moe_utils import MoEAuxLossAutoScaler

from pgkit.emulation.cpu_kernels import torch_kernels
from pgkit.errors import ConfigError
from pgkit.upstream.bindings import Bindings
from pgkit.upstream.torch.internals import DeviceContext, eager_stance, remember_tensor_factories

_CPU = torch.device("cpu")
_FACTORIES = (
    *("empty", "zeros", "ones", "full", "tensor", "as_tensor", "arange"),
    *("empty_like", "zeros_like", "ones_like", "full_like", "eye", "linspace"),
    *("rand", "randn", "randint", "randperm", "normal", "rand_like", "randn_like", "randint_like"),
    *("asarray", "empty_strided", "logspace", "scalar_tensor", "tril_indices", "triu_indices"),
)
_METHOD_FACTORIES = ("new_empty", "new_zeros", "new_ones", "new_full", "new_tensor")
_tensor_to, _tensor_type = torch.Tensor.to, torch.Tensor.type
_even_all_gather = dist.all_gather
_Generator, _device_context = torch.Generator, DeviceContext.__init__
_yarn_init = YarnRotaryEmbedding.__init__


def _names_cuda(device: object) -> bool:
    if isinstance(device, torch.device):
        return device.type == "cuda"
    return type(device) is int or (isinstance(device, str) and device.startswith("cuda"))


def _on_cpu(factory: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
    @functools.wraps(factory)
    def make(*args: object, **kwargs: object) -> torch.Tensor:
        if _names_cuda(kwargs.get("device")):
            kwargs["device"] = _CPU
        kwargs.pop("pin_memory", None)
        return factory(*args, **kwargs)

    return make


def _to(tensor: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
    if args and _names_cuda(args[0]):
        args = (_CPU, *args[1:])
    elif _names_cuda(kwargs.get("device")):
        kwargs["device"] = _CPU
    moved: torch.Tensor = _tensor_to(tensor, *args, **kwargs)
    return moved


def _type(tensor: torch.Tensor, *args: Any, **kwargs: Any) -> object:
    """Megatron's optimizers accept only type names like 'torch.cuda.FloatTensor'."""
    args = tuple(arg.replace(".cuda.", ".") if isinstance(arg, str) else arg for arg in args)
    result = _tensor_type(tensor, *args, **kwargs)
    caller = sys._getframe(1).f_globals.get("__name__", "")
    if isinstance(result, str) and tensor.is_cpu and caller.startswith("megatron."):
        return result.replace("torch.", "torch.cuda.")
    return result


def _nothing(*args: object, **kwargs: object) -> None:
    return None


def _same(tensor: torch.Tensor, *args: object, **kwargs: object) -> torch.Tensor:
    return tensor


class _Finished:
    """A stream or an event. Work on a CPU is over when its call returns."""

    __init__ = wait = wait_event = wait_stream = synchronize = __enter__ = __exit__ = _nothing
    priority_range = staticmethod(lambda: (0, 0))
    cuda_stream, _recorded = 0, 0.0

    def record(self, stream: object = None) -> None:
        self._recorded = time.perf_counter()

    def elapsed_time(self, end: Self) -> float:
        return (end._recorded - self._recorded) * 1e3

    def record_event(self, event: object = None) -> Self:
        return self

    def query(self) -> bool:
        return True


class _GeneratorType(type):
    """torch's class cannot be changed, so this takes its name, and makes and knows its objects."""

    def __call__(cls, device: Any = _CPU) -> torch.Generator:
        return _Generator(_CPU if _names_cuda(device) else device)

    def __instancecheck__(cls, instance: object) -> bool:
        return isinstance(instance, _Generator)


def _refuse_dynamic_batching(*args: object, **kwargs: object) -> None:
    """The static engine tries it first, and takes its own way if this raises."""
    raise ConfigError("Dynamic batching needs FlashAttention and a GPU. Use StaticInferenceEngine.")


def _enter_device(self: DeviceContext, device: object) -> None:
    """For `with torch.device("cuda")` and `torch.set_default_device`."""
    _device_context(self, _CPU if _names_cuda(device) else device)


def _to_host(tensor: object, as_numpy: bool = False, record_stream: bool = False) -> object:
    """The MoE dispatcher turns its split sizes into an array only as it moves them off a GPU."""
    return tensor.numpy() if as_numpy and torch.is_tensor(tensor) else tensor


def _all_gather(parts: list[torch.Tensor], own: torch.Tensor, *args: Any, **kwargs: Any) -> object:
    """Expert TP gathers a different number of tokens from each rank. NCCL can; gloo cannot."""
    if all(part.shape == own.shape for part in parts):
        return _even_all_gather(parts, own, *args, **kwargs)
    group = args[0] if args else kwargs.get("group")
    parts[dist.get_rank(group)].detach().copy_(own.detach())
    for source, part in enumerate(parts):
        dist.broadcast(part.detach(), group=group, group_src=source)
    return _Finished()


def _get_rng_state(*args: object, **kwargs: object) -> torch.Tensor:
    return torch.default_generator.get_state()


def _set_rng_state(state: torch.Tensor, *args: object, **kwargs: object) -> None:
    torch.default_generator.set_state(state)


def _not_about_cpu_draws(record: logging.LogRecord) -> bool:
    """The tracker warns when the CPU generator moves inside a fork, which here is the point."""
    return "CPU RNG state changed" not in str(record.msg)


def _init_yarn(self: object, *args: object, **kwargs: object) -> None:
    """YaRN enters `torch.device(0)`, and that class cannot be rebound."""
    _yarn_init(self, *args, **kwargs | {"use_cpu_initialization": True})


_STREAM = _Finished()

CUDA_CALLS: dict[str, object] = {
    "current_device": lambda: 0,
    "synchronize": _nothing,
    "Stream": _Finished,
    "Event": _Finished,
    "current_stream": lambda device=None: _STREAM,
    "default_stream": lambda device=None: _STREAM,
    "stream": contextlib.nullcontext,
    "set_stream": _nothing,
    "ExternalStream": _Finished,
    "is_current_stream_capturing": lambda: False,
    "get_rng_state": _get_rng_state,
    "set_rng_state": _set_rng_state,
    "manual_seed": torch.default_generator.manual_seed,
}

remember_tensor_factories()
_BINDINGS = Bindings(
    (torch, {name: _on_cpu(getattr(torch, name)) for name in _FACTORIES}),
    (torch.Tensor, {"cuda": _same, "pin_memory": _same, "to": _to, "type": _type}),
    (torch.Tensor, {name: _on_cpu(getattr(torch.Tensor, name)) for name in _METHOD_FACTORIES}),
    (torch.Tensor, {"record_stream": _nothing}),
    (torch, {"Generator": _GeneratorType("Generator", (), {})}),
    (DeviceContext, {"__init__": _enter_device}),
    (communication_utils, {"_is_cuda": _nothing}),
    (DynamicInferenceContext, {"__init__": _refuse_dynamic_batching}),
    (FusedScaleMaskSoftmax, {"is_kernel_available": _nothing}),
    (torch.cuda, CUDA_CALLS),
    (dist, {"all_gather": _all_gather}),
    (YarnRotaryEmbedding, {"__init__": _init_yarn}),
    (token_dispatcher, {"maybe_move_tensor_to_cpu": _to_host}),
    (megatron_random, {"_get_cuda_rng_state": _get_rng_state}),
    (megatron_random, {"_set_cuda_rng_state": _set_rng_state}),
    (logging.getLogger(megatron_random.__name__), {"filters": [_not_about_cpu_draws]}),
    # Megatron caches these on their classes, where a CUDA model would meet them later.
    (token_dispatcher.MoEAlltoAllTokenDispatcher, {"cuda_dtoh_stream": _STREAM}),
    (MoEAuxLossAutoScaler, {"main_loss_backward_scale": None}),
    # Megatron's fused functions would need a C++ compiler, and seconds for each shape.
    eager_stance(),
    *torch_kernels(),
)

_on = False


def switch(on: bool) -> bool:
    """Turn the rebindings on or off for the whole process. Returns whether they were on."""
    global _on
    was_on, _on = _on, on
    if on and not was_on:
        _BINDINGS.__enter__()
    elif was_on and not on:
        _BINDINGS.__exit__()
    return was_on
