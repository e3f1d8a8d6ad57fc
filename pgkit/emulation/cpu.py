"""Make Megatron's CUDA calls land on the CPU.

Names are patched, rather than intercepted by a `TorchFunctionMode`, because a mode holds for one
thread, is off during backward (where recompute runs forward code), and taxes every operation.
"""

import contextlib
import functools
import logging
import sys
import time
from collections.abc import Callable
from types import FunctionType
from typing import Any, Self

import torch
import torch.distributed as dist

from pgkit.emulation import cpu_kernels, offloading  # noqa: F401 (patches of the same scope)
from pgkit.errors import ConfigError
from pgkit.upstream.bindings import Change, diverted
from pgkit.upstream.patches import (
    Feature,
    PatchSet,
    Scope,
    find,
    models_with,
    patch,
    under,
    wrapping,
)

_CPU = torch.device("cpu")
_FUNCTIONS = (
    "empty", "zeros", "ones", "full", "tensor", "as_tensor", "arange", "eye", "linspace",
    "empty_like", "zeros_like", "ones_like", "full_like", "rand_like", "randn_like", "randint_like",
    "rand", "randn", "randint", "randperm", "normal", "asarray", "empty_strided", "logspace",
    "scalar_tensor", "tril_indices", "triu_indices",
)  # fmt: skip
_METHODS = ("new_empty", "new_zeros", "new_ones", "new_full", "new_tensor")
FACTORIES = (*under("torch:", *_FUNCTIONS), *under("torch:Tensor.", *_METHODS))
_tensor_to, _tensor_type = torch.Tensor.to, torch.Tensor.type
_even_all_gather = dist.all_gather
_Generator = torch.Generator
_RANDOM = ".tensor_parallel.random"
_DISPATCHER = ".transformer.moe.token_dispatcher"


def names_cuda(device: object) -> bool:
    if isinstance(device, torch.device):
        return device.type == "cuda"
    return type(device) is int or (isinstance(device, str) and device.startswith("cuda"))


def _on_cpu(factory: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
    @functools.wraps(factory)
    def make(*args: object, **kwargs: object) -> torch.Tensor:
        if names_cuda(kwargs.get("device")):
            kwargs["device"] = _CPU
        kwargs.pop("pin_memory", None)
        return factory(*args, **kwargs)

    return make


def _to(tensor: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
    if args and names_cuda(args[0]):
        args = (_CPU, *args[1:])
    elif names_cuda(kwargs.get("device")):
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
        return _Generator(_CPU if names_cuda(device) else device)

    def __instancecheck__(cls, instance: object) -> bool:
        return isinstance(instance, _Generator)


def _refuse_dynamic_batching(*args: object, **kwargs: object) -> None:
    """The static engine tries it first, and takes its own way if this raises."""
    raise ConfigError("Dynamic batching needs FlashAttention and a GPU. Use StaticInferenceEngine.")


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


@wrapping(
    "emulation",
    Scope.CPU,
    "torch.utils._device:DeviceContext.__init__",
    uses=("torch.utils._device:_device_constructors",),
    needed_by=Feature(),
)
def device_context(stock: Any) -> object:
    """Takes a GPU for the CPU in `with torch.device(...)` and `torch.set_default_device`."""
    find("torch.utils._device:_device_constructors")()  # it must cache the real factories
    return lambda self, device: stock(self, _CPU if names_cuda(device) else device)


@wrapping("emulation", Scope.CPU, *FACTORIES)
def tensor_factories(stock: Any) -> object:
    """Makes on the CPU the tensors that are asked for on a GPU or in pinned memory."""
    return _on_cpu(stock)


@wrapping("emulation", Scope.CPU, "torch.jit._builtins:_find_builtin", needed_by=Feature())
def scripted_factories(stock: Any) -> object:
    """Shows TorchScript the factories beneath these patches. It knows an operator by identity."""

    def find_builtin(function: Any) -> object:
        while isinstance(function, FunctionType) and hasattr(function, "__wrapped__"):
            if function.__globals__.get("__package__") != __package__:
                break
            function = function.__wrapped__
        return stock(function)

    return find_builtin


@patch(
    "emulation",
    Scope.CPU,
    *under("torch:Tensor.", "cuda", "pin_memory", "to", "type", "record_stream"),
)
def tensor_moves() -> list[Change]:
    """Leaves on the CPU a tensor that is moved to a GPU. Only Megatron, whose optimizers need them,
    is given CUDA's type names."""
    moves = {"cuda": _same, "pin_memory": _same, "to": _to, "type": _type}
    return [(torch.Tensor, moves | {"record_stream": _nothing})]


@patch("emulation", Scope.CPU, *under("torch.cuda:", *CUDA_CALLS), "torch:Generator")
def cuda_calls() -> list[Change]:
    """Gives streams and events that do nothing, and the CPU's generator for CUDA's."""
    return [(torch.cuda, CUDA_CALLS), (torch, {"Generator": _GeneratorType("Generator", (), {})})]


@patch("emulation", Scope.CPU, *under(f"{_RANDOM}:", "_get_cuda_rng_state", "_set_cuda_rng_state"))
def tracker_on_the_cpu() -> list[Change]:
    """Has Megatron's RNG tracker fork the CPU's generator, without a warning that this moves."""
    home = find(_RANDOM)
    return [
        (home, {"_get_cuda_rng_state": _get_rng_state, "_set_cuda_rng_state": _set_rng_state}),
        (logging.getLogger(home.__name__), {"filters": [_not_about_cpu_draws]}),
    ]


@patch("emulation", Scope.CPU, "torch.distributed:all_gather")
def uneven_all_gather() -> list[Change]:
    """Gathers uneven sizes, which gloo cannot, with one broadcast from each rank."""
    return [(dist, {"all_gather": _all_gather})]


@patch(
    "emulation",
    Scope.CPU,
    *under(
        f"{_DISPATCHER}:", "maybe_move_tensor_to_cpu", "MoEAlltoAllTokenDispatcher.cuda_dtoh_stream"
    ),
    ".transformer.moe.moe_utils:MoEAuxLossAutoScaler.main_loss_backward_scale",
    needed_by=models_with(lambda config: config.num_moe_experts),
)
def experts_on_the_cpu() -> list[Change]:
    """Gives the MoE dispatcher its split sizes as an array. It also keeps a CPU's stream and loss
    scale out of the classes where Megatron caches them, and a CUDA model would meet them."""
    dispatcher = find(_DISPATCHER)
    return [
        (dispatcher, {"maybe_move_tensor_to_cpu": _to_host}),
        (dispatcher.MoEAlltoAllTokenDispatcher, {"cuda_dtoh_stream": _STREAM}),
        (
            find(".transformer.moe.moe_utils:MoEAuxLossAutoScaler"),
            {"main_loss_backward_scale": None},
        ),
    ]


@wrapping(
    "emulation",
    Scope.CPU,
    ".models.common.embeddings:YarnRotaryEmbedding.__init__",
    needed_by=Feature(),
)
def yarn_on_the_cpu(stock: Any) -> object:
    """Builds YaRN on the CPU, since it enters `torch.device(0)`, a class that cannot be patched."""
    return lambda self, *args, **kw: stock(self, *args, **kw | {"use_cpu_initialization": True})


@wrapping(
    "emulation",
    Scope.CPU,
    ".fusions.fused_softmax:FusedScaleMaskSoftmax.is_kernel_available",
    needed_by=Feature(),
)
def no_fused_softmax(stock: Any) -> object:
    """Takes torch's softmax, since the fused one is a CUDA kernel."""
    return _nothing


@wrapping(
    "emulation",
    Scope.CPU,
    ".inference.communication_utils:_is_cuda",
    needed_by=Feature((".inference.engines:StaticInferenceEngine.__init__",)),
)
def inference_on_the_cpu(stock: Any) -> object:
    """Skips the inference engine's check that its tensors are on a GPU."""
    return _nothing


@wrapping(
    "emulation",
    Scope.CPU,
    ".inference.contexts.dynamic_context:DynamicInferenceContext.__init__",
    needed_by=Feature((".inference.engines:StaticInferenceEngine.__init__",)),
)
def no_dynamic_batching(stock: Any) -> object:
    """Refuses dynamic batching, which needs FlashAttention."""
    return _refuse_dynamic_batching  # the static engine then does without


@wrapping(
    "emulation",
    Scope.CPU,
    "torch._dynamo.eval_frame:_stance",
    uses=("torch._dynamo.eval_frame:DynamoStance",),
    needed_by=Feature(),
)
def eager_execution(stock: Any) -> object:
    """Turns `torch.compile` off, since it needs a C++ compiler, and seconds for each shape."""
    # `torch.compiler.set_stance` does the same, and is slow to enter.
    return find("torch._dynamo.eval_frame:DynamoStance")("force_eager")


def _copy_storage(target: torch.Tensor, source: torch.Tensor) -> None:
    storage = source.untyped_storage()
    target.untyped_storage().resize_(storage.nbytes()).copy_(storage)


@patch("emulation", Scope.CPU, f"{_RANDOM}:_get_share_storage", since=(0, 20), needed_by=Feature())
def copied_recomputation() -> list[Change]:
    """Copies recomputed outputs, since sharing them needs a C++ compiler."""
    return [diverted(find(f"{_RANDOM}:_get_share_storage"), lambda: _copy_storage)]


_PATCHES = PatchSet(Scope.CPU)
_on = False


def switch(on: bool) -> bool:
    """Turn the patches on or off for the whole process. Returns whether they were on."""
    global _on
    was_on = _on
    if on and not was_on:
        _PATCHES.__enter__()
    elif was_on and not on:
        _PATCHES.__exit__()
    _on = on
    return was_on
