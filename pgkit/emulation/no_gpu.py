"""Let a whole program that was written for GPUs start on a machine that has none.

A CPU collection's patches serve a model. These serve what comes before and around it.
"""

import contextlib
import functools
import inspect
import os
import re
import resource
import sys
import sysconfig
from collections import defaultdict
from collections.abc import Callable, Iterator
from types import FrameType, SimpleNamespace
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from torch.distributed import device_mesh
from torch.distributed import distributed_c10d as c10d

from pgkit.errors import ConfigError
from pgkit.upstream.bindings import Bindings, Change, diverted, original_of
from pgkit.upstream.patches import Scope, patch, under, wrapping

_STANDARD_LIBRARY = sysconfig.get_path("stdlib")
_TENSOR_TYPES = ("Float", "Double", "Half", "BFloat16", "Long", "Int", "Short", "Byte", "Bool")
_IGNORED = (
    "set_device", "empty_cache", "ipc_collect", "init", "set_per_process_memory_fraction",
    "reset_peak_memory_stats", "reset_max_memory_allocated", "reset_accumulated_memory_stats",
)  # fmt: skip
_COUNTERS = (
    "memory_allocated", "memory_reserved", "max_memory_allocated", "max_memory_reserved",
    "device_memory_used", "utilization", "temperature", "power_draw", "clock_rate",
)  # fmt: skip
_NEEDING_A_GPU = {"CUDAGraph": "CUDA graphs", "MemPool": "CUDA memory pools"}
# Megatron asks older GPUs for CUDA_DEVICE_MAX_CONNECTIONS=1, which would mean nothing here.
_CAPABILITY = (10, 0)
_in_use = SimpleNamespace(on=False)


def gloo_for_nccl(backend: str) -> str:
    """While these stand-ins are on, the backend that a request for `backend` gets."""
    return "gloo" if _in_use.on and re.search("nccl|ucc|cuda:", backend.lower()) else backend


def is_program(frame: FrameType) -> bool:
    """Whether it runs Megatron or the user's code. Other libraries would load CUDA's kernels."""
    package = str(frame.f_globals.get("__name__")).partition(".")[0]
    main = getattr(sys.modules["__main__"], "__package__", None) or "__main__"
    if package in ("torch", "pgkit"):
        return False
    file = frame.f_code.co_filename
    installed = "-packages" in file or file.startswith(_STANDARD_LIBRARY)
    own = ("megatron", "__main__", "__mp_main__", main.partition(".")[0])
    return package in own or not installed


def _for_the_program(name: str, answer: Callable[[], object]) -> Callable[..., object]:
    truthful = getattr(torch.cuda, name)

    @functools.wraps(truthful)
    def ask() -> object:
        return answer() if is_program(sys._getframe(1)) else truthful()

    return ask


def _local_ranks() -> int:
    return int(os.environ.get("LOCAL_WORLD_SIZE") or os.environ.get("WORLD_SIZE") or 1)


def _memory() -> int:
    return os.sysconf("SC_PHYS_PAGES") * resource.getpagesize()


def _properties(device: object = None) -> SimpleNamespace:
    major, minor = _CAPABILITY
    cores = os.cpu_count()
    return SimpleNamespace(
        name="CPU", major=major, minor=minor, total_memory=_memory(), multi_processor_count=cores
    )


def _constant(value: object) -> Callable[..., object]:
    return lambda *args, **kwargs: value


@contextlib.contextmanager  # unlike nullcontext, it is also a decorator
def _no_context(*args: object, **kwargs: object) -> Iterator[None]:
    yield


def _refusing(name: str, what: str) -> type:
    def refuse(*args: object, **kwargs: object) -> NoReturn:
        raise ConfigError(
            f"{what} (torch.cuda.{name}) need a GPU, and there is none. Turn them off."
        )

    return type(name, (), {"__init__": refuse})


@patch(
    "emulation",
    Scope.NO_GPU,
    *under("torch.cuda:", "is_available", "device_count", "get_device_properties"),
    where_present=under("torch.cuda:", *_IGNORED, *_COUNTERS, *_NEEDING_A_GPU),
)
def device_queries() -> list[Change]:
    """Answers these and CUDA's other device queries, tensor types and NVTX calls for the CPU."""
    generator = torch.default_generator
    answers: dict[str, object] = {
        "is_available": _for_the_program("is_available", lambda: True),
        "device_count": _for_the_program("device_count", _local_ranks),
        "get_device_properties": _properties,
        "get_device_capability": _constant(_CAPABILITY),
        "get_device_name": _constant("CPU"),
        "is_bf16_supported": _constant(True),
        "mem_get_info": lambda device=None: (_memory(), _memory()),
        "memory_stats": lambda device=None: defaultdict(int),
        "memory_summary": _constant(""),
        "initial_seed": generator.initial_seed,
        "manual_seed_all": generator.manual_seed,
        "get_rng_state_all": lambda: [generator.get_state()],
        "set_rng_state_all": lambda states: generator.set_state(next(iter(states))),
        "device": type("device", (contextlib.nullcontext,), {}),
        # A function each, since Dynamo keeps a rule for each, and refuses two for one object.
        **{name: _constant(None) for name in _IGNORED},
        **{name: _constant(0) for name in _COUNTERS},
        **{f"{kind}Tensor": getattr(torch, f"{kind}Tensor") for kind in _TENSOR_TYPES},
        **{name: _refusing(name, what) for name, what in _NEEDING_A_GPU.items()},
    }
    marks = {name: _constant(None) for name in ("range_push", "range_pop", "mark")}
    states = {name: getattr(torch.cuda, name) for name in ("get_rng_state", "set_rng_state")}
    return [
        (torch.cuda, answers),
        (torch.cuda.nvtx, marks | {"range": _no_context}),
        (torch.cuda.random, states),
    ]


def _editing(function: Callable[..., Any], edit: Callable[[dict[str, Any]], None]) -> Any:
    """`function`, after `edit` has changed its arguments, which it gets by name."""
    signature = inspect.signature(function)

    @functools.wraps(function)
    def edited(*args: object, **kwargs: object) -> object:
        call = signature.bind(*args, **kwargs)
        edit(call.arguments)
        return function(*call.args, **call.kwargs)

    return edited


def _on_gloo(arguments: dict[str, object]) -> None:
    if (backend := gloo_for_nccl(str(arguments["backend"]))) != str(arguments["backend"]):
        arguments["backend"] = dist.Backend(backend)
    for name in arguments.keys() & {"backend_options", "device_id"}:
        arguments[name] = None


def _meeting_by_members(arguments: dict[str, Any]) -> None:
    """On NCCL, ranks may give one `new_group` call different lists, and so get one name for all."""
    _on_gloo(arguments)
    if (ranks := arguments["global_ranks_in_group"]) and arguments["group_name"].isdigit():
        arguments["store"] = dist.PrefixStore(f"of {min(ranks)}", arguments["store"])


def _on_cpu(arguments: dict[str, object]) -> None:
    if arguments["device_type"] == "cuda":
        arguments["device_type"] = "cpu"


def _flat(arguments: dict[str, object]) -> None:
    """NCCL counts elements, where gloo wants the shapes to agree too."""
    for name, value in arguments.items():
        if isinstance(value, torch.Tensor) and value.is_contiguous():
            arguments[name] = value.view(-1)


def _premultiplied(arguments: dict[str, Any]) -> None:
    """gloo has no PREMUL_SUM, so the product comes first."""
    op: Any = arguments.get("op")
    if op is None or op != dist.ReduceOp.PREMUL_SUM:
        return
    arguments["op"], factor = dist.ReduceOp.SUM, op.__getstate__()[1]
    with torch.no_grad():
        if "tensor" in arguments:
            arguments["tensor"].mul_(factor)
        elif "input" in arguments:
            arguments["input"] = arguments["input"] * factor
        else:
            arguments["input_list"] = [each * factor for each in arguments["input_list"]]


def _flat_and_premultiplied(arguments: dict[str, Any]) -> None:
    _premultiplied(arguments)
    _flat(arguments)


_COLLECTIVES: dict[str, Callable[[dict[str, Any]], None]] = {
    "all_gather_into_tensor": _flat,
    "reduce_scatter_tensor": _flat_and_premultiplied,
    **dict.fromkeys(("all_reduce", "reduce", "reduce_scatter"), _premultiplied),
}
_NEWER_COLLECTIVES = {"all_gather_single": _flat, "reduce_scatter_single": _flat_and_premultiplied}


def _diverting(function: Any, edit: Callable[[dict[str, Any]], None]) -> Change:
    function = inspect.unwrap(function)
    return diverted(function, _editing(original_of(function), edit))


@patch(
    "emulation",
    Scope.NO_GPU,
    *under(
        "torch.distributed.distributed_c10d:",
        "init_process_group",
        *_COLLECTIVES,
        "_new_process_group_helper",
        "_get_default_timeout",
    ),
    "torch.distributed:barrier",
    "torch.distributed.device_mesh:DeviceMesh.__init__",
    where_present=under("torch.distributed.distributed_c10d:", *_NEWER_COLLECTIVES),
)
def gloo_in_place_of_nccl() -> list[Change]:
    """Gives gloo to a request for NCCL, without its options and devices, and with NCCL's
    `PREMUL_SUM` and its rules for the shapes of gathers and the lists of `new_group`."""
    # torch's own functions look these up on each call, so imports by name are reached too.
    helpers = {"_new_process_group_helper": _meeting_by_members, "_get_default_timeout": _on_gloo}
    collectives = (_COLLECTIVES | _NEWER_COLLECTIVES).items()
    mesh = device_mesh.DeviceMesh
    return [
        (_in_use, {"on": True}),
        _diverting(c10d.init_process_group, lambda given: given.pop("device_id", None)),
        *(_diverting(vars(c10d)[name], edit) for name, edit in collectives if name in vars(c10d)),
        (c10d, {name: _editing(getattr(c10d, name), edit) for name, edit in helpers.items()}),
        (dist, {"barrier": _editing(dist.barrier, lambda given: given.pop("device_ids", None))}),
        (mesh, {"__init__": _editing(mesh.__init__, _on_cpu)}),
    ]


def _is_gpu(device: object) -> bool:
    return type(device) is int or str(device).startswith("cuda")


def _module_to(move: Callable[..., object]) -> Callable[..., object]:
    """It reads a number as a GPU before any tensor is asked to move."""

    @functools.wraps(move)
    def to(module: torch.nn.Module, *args: object, **kwargs: object) -> object:
        named = {name: "cpu" if _is_gpu(value) else value for name, value in kwargs.items()}
        return move(module, *("cpu" if _is_gpu(each) else each for each in args), **named)

    return to


def _loaded_on_cpu(arguments: dict[str, object]) -> None:
    if (place := arguments.get("map_location")) is None or _is_gpu(place):
        arguments["map_location"] = "cpu"


def _on_no_device(arguments: dict[str, object]) -> None:
    arguments.update(dict.fromkeys(arguments.keys() & {"device_ids", "output_device"}))


@patch(
    "emulation",
    Scope.NO_GPU,
    "torch:load",
    *under("torch.nn:", "Module.to", "parallel.DistributedDataParallel.__init__"),
)
def placement_on_the_cpu() -> list[Change]:
    """Takes a GPU for the CPU when a module is moved, wrapped or loaded."""
    module, wrapper = torch.nn.Module, torch.nn.parallel.DistributedDataParallel
    return [
        (module, {"to": _module_to(module.to)}),
        (torch, {"load": _editing(torch.load, _loaded_on_cpu)}),
        (wrapper, {"__init__": _editing(wrapper.__init__, _on_no_device)}),
    ]


def _autocast_on_cpu(arguments: dict[str, object]) -> None:
    if arguments["device_type"] == "cuda" and arguments.get("dtype") is None:
        arguments["dtype"] = torch.get_autocast_dtype("cuda")
    _on_cpu(arguments)


@wrapping("emulation", Scope.NO_GPU, "torch:autocast.__init__")
def autocast_on_the_cpu(stock: Any) -> object:
    """Gives the CPU's autocast, with CUDA's default dtype, to a request for CUDA's."""
    return _editing(stock, _autocast_on_cpu)


def stand_ins() -> Bindings:
    """Make them while a CPU collection's patches are on, since they build on those."""
    return (
        device_queries() + gloo_in_place_of_nccl() + placement_on_the_cpu() + autocast_on_the_cpu()
    )
