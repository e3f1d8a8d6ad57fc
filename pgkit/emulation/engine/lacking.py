"""What Transformer Engine on a CPU lacks, FP8 above all. Each use of it is refused by name."""

import contextlib
import functools
from collections.abc import Callable
from types import SimpleNamespace
from typing import NoReturn

from pgkit.errors import ConfigError

_LACKS = (
    "Transformer Engine's {} needs a GPU. With none, pgkit supplies that library's usual layers in "
    "plain torch, without FP8, FP4 and its other kernels. Turn that feature off."
)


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
        raise ConfigError(_LACKS.format(name))

    return _Lacking(name, (), {"__new__": refuse})


def _only_when_off(name: str) -> Callable[..., object]:
    def context(enabled: bool = True, *args: object, **kwargs: object) -> object:
        if enabled or kwargs.get("calibrating"):
            raise ConfigError(_LACKS.format(name))
        return contextlib.nullcontext()

    context.__name__ = context.__qualname__ = name
    return context


autocast, fp8_autocast = _only_when_off("autocast"), _only_when_off("fp8_autocast")
fp8_model_init = _only_when_off("fp8_model_init")
quantized_model_init = _only_when_off("quantized_model_init")


def check_fp8_support() -> tuple[bool, str]:
    return False, "FP8 needs a GPU."


def check_mxfp8_support() -> tuple[bool, str]:
    return check_fp8_support()


class FP8GlobalStateManager(metaclass=_Lacking):
    """Says that FP8 is off."""

    quantization_state = SimpleNamespace(autocast_depth=0)
    is_fp8_enabled = is_fp8_calibration = is_first_fp8_module = staticmethod(lambda: False)
    with_fp8_parameters = with_high_precision_init_val = staticmethod(lambda: False)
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
