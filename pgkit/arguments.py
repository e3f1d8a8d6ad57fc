"""Read the values of arguments and of configs, in each way that users spell them. No torch."""

import contextlib
import math
import operator
import os
import re
import reprlib
from datetime import timedelta
from pathlib import Path
from typing import Any

from pgkit.errors import ConfigError, LayoutError, did_you_mean
from pgkit.layout import Layout

Json = dict[str, Any]  # as parsed from JSON, or ready for it

_SHORT_DTYPES = {
    "bf16": "bfloat16",
    "fp16": "float16",
    "16": "float16",
    "half": "float16",
    "fp32": "float32",
    "32": "float32",
    "float": "float32",
}
_TRUTH = {"true": True, "yes": True, "on": True, "1": True}
_TRUTH |= {"false": False, "no": False, "off": False, "0": False}
ITEMSIZES = {"float32": 4, "bfloat16": 2, "float16": 2}
_MAX_COUNT = 2**63 - 1


def dtype_spelled(value: object) -> str:
    """torch's own name for a dtype, or for any spelling of one."""
    name = str(value).strip().lower().removeprefix("torch.")
    return _SHORT_DTYPES.get(name, name)


def truth_spelled(value: object) -> bool | None:
    """`None` if it spells neither."""
    return _TRUTH.get(str(value).strip().lower())


def number_spelled(value: Any) -> float:
    """NaN if it spells no number. A bool does not."""
    try:
        return math.nan if isinstance(value, bool) else float(value)
    except (TypeError, ValueError, OverflowError):
        return math.nan


def refusal(name: str, value: object, why: str) -> ConfigError:
    return ConfigError(f"{name}={reprlib.repr(value)} {why}")


def as_flag(name: str, value: object, *, absent: bool = False) -> bool:
    """`value` as a bool. Python's own test would take the string "false" for true."""
    truth = absent if value is None else truth_spelled(value)
    if truth is None:
        raise refusal(name, value, "is neither true nor false. Give one of those.")
    return truth


def as_count(name: str, value: Any, least: float = 1, most: int = _MAX_COUNT) -> int:
    """`value` as an int, also from "100" or 1e3."""
    with contextlib.suppress(TypeError, ValueError):
        spelled = isinstance(value, str | float) and float(value).is_integer()
        count = int(float(value)) if spelled else operator.index(value)
        if not isinstance(value, bool) and least <= count <= most:
            return count
    bounds = f"of {least} or more" if most == _MAX_COUNT else f"from {least} to {most}"
    wanted = "a whole number" if least == -math.inf else f"an int {bounds}"
    raise refusal(name, value, f"cannot be used. Give {wanted}.")


def as_number(name: str, value: object) -> float:
    if math.isnan(number := number_spelled(value)):
        raise refusal(name, value, "cannot be used. Give a number, such as 1e-5.")
    return number


def as_positive(name: str, value: object, *, zero: bool = False) -> float:
    """A finite number above 0, or 0 too if `zero`."""
    number = number_spelled(value)
    if not (0 < number < math.inf or (zero and number == 0)):
        wanted = "of 0 or more" if zero else "above 0"
        raise refusal(name, value, f"cannot be used. Give a number {wanted}.")
    return number


def as_int(name: str, value: object) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise ConfigError(f"{name}={value!r} is a {type(value).__name__}. Give an int.")
    return operator.index(value)


def as_timeout(timeout: object) -> timedelta:
    seconds = timeout.total_seconds() if isinstance(timeout, timedelta) else number_spelled(timeout)
    if not 0 < seconds < timedelta.max.total_seconds():
        raise ConfigError(f"{timeout=} cannot be used. Give seconds above zero, or a timedelta.")
    return timedelta(seconds=seconds)


def require_layout(name: str, layout: object) -> None:
    if not isinstance(layout, Layout):
        raise LayoutError(f"{name}={layout!r} is not a Layout. For a dict, use Layout.from_dict().")


def require_whole_weights(*remat_sizes: int) -> None:
    if max(remat_sizes, default=1) > 1:
        raise ConfigError(
            "With gtp_remat or expt_gtp_remat above 1, pgkit makes the groups for Megatron's own "
            "code, but does not seed, train, save or move such a model. Set both to 1."
        )


def require_functions(*required: str, **given: object) -> None:
    """Each of `given` may be `None`, unless it is named in `required`."""
    for name, value in given.items():
        if not callable(value) and (name in required or value is not None):
            raise ConfigError(f"{name} is a {type(value).__name__}. Give a function.")


def as_weight_dtype(dtype: object) -> str:
    """torch's name for a dtype that is given as one, or by either of its usual names."""
    if (name := dtype_spelled(dtype)) in ITEMSIZES:
        return name
    # Another number usually names another dtype, and gets no hint. But bfloat has only one width.
    hint = did_you_mean(re.sub(r"^bf(loat)?\d\d$", "bfloat16", name), ITEMSIZES)
    raise ConfigError(
        f"{dtype!r} is not a dtype for weights.{hint} Give one of {', '.join(ITEMSIZES)}."
    )


def as_directory(directory: object, name: str = "directory") -> Path:
    if not isinstance(directory, str | os.PathLike) or not os.fspath(directory):
        raise ConfigError(f"{name}={directory!r} is not a path. Give a str or a Path.")
    if "://" in str(directory):
        raise ConfigError(f"{name}={directory!r} is a URL. Give a path that all ranks share.")
    return Path(directory).expanduser().absolute()
