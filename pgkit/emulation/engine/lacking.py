"""What Transformer Engine on a CPU lacks, FP8 above all. Each use of it is refused by name."""

import contextlib
import enum
import functools
from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import NoReturn

import torch

from pgkit.errors import ConfigError

_LACKS = (
    "Transformer Engine's {} needs a GPU. With none, pgkit supplies that library's usual layers in "
    "plain torch, without FP8, FP4 and its other kernels. Turn that feature off."
)
_ABSENT = "pgkit's Transformer Engine for CPUs lacks {}. Use {}, or the real library on GPUs."
_SUBSTITUTES = {
    "LayerNormMLP": "LayerNormLinear, an activation and Linear",
    "MultiheadAttention": "LayerNormLinear, DotProductAttention and Linear",
    "TransformerLayer": "Megatron's TransformerLayer with its spec for Transformer Engine",
}


class _LackingAttributeError(ConfigError, AttributeError):
    """Programs probe for a feature with `hasattr`."""


def refuse_attribute(owner: str, name: str) -> NoReturn:
    raise _LackingAttributeError(_LACKS.format(f"{owner}.{name}"))


class _Lacking(type):
    def __getattr__(cls, name: str) -> NoReturn:
        refuse_attribute(cls.__name__, name)


@functools.cache
def lacking(name: str) -> type:
    """A class, even for a function, since programs derive from it and give it to `isinstance`."""

    def refuse(*args: object, **kwargs: object) -> NoReturn:
        if name in _SUBSTITUTES:
            raise ConfigError(_ABSENT.format(name, _SUBSTITUTES[name]))
        raise ConfigError(_LACKS.format(name))

    return _Lacking(name, (), {"__new__": refuse})


@contextlib.contextmanager  # unlike nullcontext, it is also a decorator
def _off() -> Iterator[None]:
    yield


def _only_when_off(name: str) -> Callable[..., object]:
    def context(enabled: bool = True, *args: object, **kwargs: object) -> object:
        if enabled or kwargs.get("calibrating"):
            raise ConfigError(_LACKS.format(f"FP8 or FP4 ({name})"))
        return _off()

    context.__name__ = context.__qualname__ = name
    return context


autocast, fp8_autocast = _only_when_off("autocast"), _only_when_off("fp8_autocast")
fp8_model_init = _only_when_off("fp8_model_init")
quantized_model_init = _only_when_off("quantized_model_init")


def check_support() -> tuple[bool, str]:
    return False, "FP8 and FP4 need a GPU."


def is_available(return_reason: bool = False) -> bool | tuple[bool, str]:
    return check_support() if return_reason else False


def is_bf16_available(return_reason: bool = False) -> bool | tuple[bool, str]:
    return (True, "") if return_reason else True


def is_bf16_compatible() -> bool:
    return True


def get_device_compute_capability(device: object = None) -> tuple[int, int]:
    return torch.cuda.get_device_capability()


def get_cudnn_version() -> tuple[int, int, int]:
    return 0, 0, 0


class Format(enum.Enum):
    E2M1, E4M3, E5M2, HYBRID, UE5M3 = "E2M1", "E4M3", "E5M2", "HYBRID", "UE5M3"


class Recipe:
    """It keeps its settings and does nothing, since programs make one even with FP8 off."""

    def __init__(self, *args: object, **settings: object) -> None:
        vars(self).update(settings)

    def __getattr__(self, name: str) -> NoReturn:
        refuse_attribute(type(self).__name__, name)


class DelayedScaling(Recipe): ...


class Float8CurrentScaling(Recipe): ...


class Float8BlockScaling(Recipe): ...


class MXFP8BlockScaling(Recipe): ...


class NVFP4BlockScaling(Recipe): ...


class CustomRecipe(Recipe): ...


def get_default_recipe() -> Recipe:
    return DelayedScaling()


class FP8GlobalStateManager(metaclass=_Lacking):
    """Says that FP8 is off."""

    quantization_state = SimpleNamespace(autocast_depth=0)
    is_fp8_enabled = is_fp8_calibration = is_first_fp8_module = staticmethod(lambda: False)
    with_fp8_parameters = with_high_precision_init_val = staticmethod(lambda: False)
    is_fp8_available = is_mxfp8_available = staticmethod(check_support)
    is_fp8_block_scaling_available = is_nvfp4_available = staticmethod(check_support)
    reset = staticmethod(lambda: None)


class DType(metaclass=_Lacking):
    """Megatron's FSDP reads these two as it is imported."""

    kFloat8E4M3, kFloat8E5M2 = "E4M3", "E5M2"


class MXFP8Quantizer:
    """Megatron's FSDP makes one as it is imported, so only its use is refused."""

    def __init__(self, *args: object, **kwargs: object) -> None:
        pass

    def __getattr__(self, name: str) -> NoReturn:
        refuse_attribute("MXFP8Quantizer", name)

    def __call__(self, *args: object, **kwargs: object) -> NoReturn:
        raise ConfigError(_LACKS.format("MXFP8Quantizer"))
