"""What the layers share: their extra state, their devices and dtypes, and their refusals."""

import contextlib
from collections import deque
from collections.abc import Callable
from importlib import import_module
from typing import Any, Self

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from pgkit.errors import ConfigError

Device = torch.device | str | int
Initializer = Callable[[Tensor], object]


def refuse(where: str, **arguments: object) -> None:
    """Raise for the first of `arguments` that is neither `None` nor false."""
    for name, value in arguments.items():
        if value is not None and value is not False:
            raise ConfigError(
                f"pgkit's Transformer Engine for CPUs lacks {name} in {where}. Leave it out, or "
                "run on GPUs with the real library."
            )


def placed(device: Device | None = None) -> Device:
    """The library's default device is the current GPU, which is the CPU where there is none."""
    if device is None or device == "cuda":
        return "cuda" if torch.cuda.is_available() else "cpu"
    return device


def autocast_dtype(tensor: Tensor) -> torch.dtype | None:
    kind = tensor.device.type
    enabled = torch.amp.is_autocast_available(kind) and torch.is_autocast_enabled(kind)
    return torch.get_autocast_dtype(kind) if enabled else None


def widened(tensor: Tensor) -> Tensor:
    """The kernels compute in fp32, whatever they read and write."""
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


class OnlyWhereSupplied:
    """In an object's state, it lets a pickle of the object load only where this is the library."""

    def __deepcopy__(self, memo: object) -> Self:
        return self

    def __reduce__(self) -> tuple[Callable[[], object], tuple[()]]:
        return _require_supplied, ()


def _require_supplied() -> OnlyWhereSupplied:
    with contextlib.suppress(ImportError):
        base = import_module("transformer_engine.pytorch.module.base")
        if base.TransformerEngineBaseModule is TransformerEngineBaseModule:
            return OnlyWhereSupplied()
    raise ConfigError(
        "This pickle holds a part of pgkit's Transformer Engine for CPUs, which is not the real "
        "library. Load it inside replace_mpu() with no GPU, and save its state_dict(), which both "
        "take."
    )


class EngineModule(torch.nn.Module):
    """A module whose state dict has the library's `_extra_state`, which only FP8 fills."""

    def __init__(self) -> None:
        super().__init__()
        self._only_where_supplied = OnlyWhereSupplied()
        self.param_init_meta: dict[str, Initializer] = {}

    def get_extra_state(self) -> Tensor:
        return torch.empty(0, dtype=torch.uint8, device="cpu")

    def set_extra_state(self, state: object) -> None:
        """FP8's scales, if there are any, have no bearing on other dtypes."""

    def _add_parameter(
        self, name: str, shape: tuple[int, ...], init: Initializer, **options: Any
    ) -> None:
        self.register_parameter(name, torch.nn.Parameter(torch.empty(shape, **options)))
        self.param_init_meta[name] = init

    def _initialize(self) -> None:
        """A parameter on the meta device gets memory first."""
        for name, init in self.param_init_meta.items():
            if (parameter := getattr(self, name)).is_meta:
                parameter = torch.nn.Parameter(torch.empty_like(parameter, device=placed()))
                setattr(self, name, parameter)
            with torch.no_grad():
                init(parameter)


class WeightGradStore:
    """The weights' gradients that wait for `backward_dw`."""

    def __init__(self, delay_wgrad_compute: bool = False, ub_bulk_wgrad: bool = False) -> None:
        self.enabled = delay_wgrad_compute
        self.waiting: deque[Callable[[], None]] = deque()

    def delay_wgrad_compute(self) -> bool:
        return self.enabled

    def enable_delay_wgrad_compute(self) -> None:
        self.enabled = True

    def disable_delay_wgrad_compute(self) -> None:
        self.enabled = False


class TransformerEngineBaseModule(EngineModule):
    """The base of the linear layers and of attention."""

    fp8 = fp8_calibration = fp8_initialized = primary_weights_in_fp8 = False

    def __init__(self, name: str | None = None) -> None:
        super().__init__()
        self.name = name
        self.fp8_meta: dict[str, object] = {"fp8_checkpoint": False, "fp8_group": None}
        self.tp_group: ProcessGroup | None = None
        self.tp_size, self.sequence_parallel = 1, False
        self.activation_dtype: torch.dtype | None = None
        self.wgrad_store = WeightGradStore()
        self.wgrad_accumulation_and_reduce_hooks: list[Callable[[], object]] = []

    def init_fp8_metadata(self, num_gemms: int = 1) -> None:
        """Megatron calls this whenever grouped experts load."""

    def set_tensor_parallel_group(self, tp_group: ProcessGroup | None) -> None:
        self.tp_group = tp_group

    def need_backward_dw(self) -> bool:
        return self.wgrad_store.delay_wgrad_compute()

    def register_wgrad_accumulation_and_reduce_hooks(
        self, wgrad_accumulation_and_reduce_hook: Callable[[], object]
    ) -> None:
        self.wgrad_accumulation_and_reduce_hooks.append(wgrad_accumulation_and_reduce_hook)

    def backward_dw(self) -> None:
        """Compute the weights' gradients for the earliest backward pass that left them."""
        if not self.need_backward_dw():
            return
        if not self.wgrad_store.waiting:
            raise RuntimeError("backward_dw() was called with no backward pass before it.")
        with torch.no_grad():
            self.wgrad_store.waiting.popleft()()
        for hook in self.wgrad_accumulation_and_reduce_hooks:
            hook()

    def _join(self, tp_group: ProcessGroup | None, tp_size: int) -> None:
        self.tp_group = tp_group
        self.tp_size = tp_size if tp_group is None else tp_group.size()

    def _cast(self, inp: Tensor) -> Tensor:
        """Outside autocast, the input must have the parameters' dtype."""
        dtype = autocast_dtype(inp)
        if dtype is None and self.activation_dtype != inp.dtype:
            for name, parameter in self.named_parameters():
                if parameter.dtype != inp.dtype:
                    raise TypeError(
                        f"The input is {inp.dtype} and {name!r} is {parameter.dtype}. Outside "
                        "autocast, Transformer Engine needs one dtype for both."
                    )
        self.activation_dtype = dtype or inp.dtype
        return inp.to(self.activation_dtype)
