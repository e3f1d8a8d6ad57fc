"""The ways in which configs spell a dtype, a truth value or a number. It needs no torch."""

import contextlib
import math
import operator
import os
import re
from pathlib import Path
from typing import Any

from pgkit._errors import ConfigError, did_you_mean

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


def as_flag(name: str, value: object, *, absent: bool = False) -> bool:
    """`value` as a bool. Python's own test would take the string "false" for true."""
    truth = absent if value is None else truth_spelled(value)
    if truth is None:
        raise ConfigError(f"{name}={value!r} is neither true nor false. Give one of those.")
    return truth


def as_count(name: str, value: Any, least: int) -> int:
    """`value` as an int, also from "100" or 1e3."""
    with contextlib.suppress(TypeError, ValueError):
        spelled = isinstance(value, str | float) and float(value).is_integer()
        count = int(float(value)) if spelled else operator.index(value)
        if not isinstance(value, bool) and least <= count <= _MAX_COUNT:
            return count
    raise ConfigError(f"{name}={value!r} cannot be used. Give an int of {least} or more.")


def as_weight_dtype(dtype: object) -> str:
    """torch's name for a dtype that is given as one, or by either of its usual names."""
    if (name := dtype_spelled(dtype)) in ITEMSIZES:
        return name
    # Another number usually names another dtype, and gets no hint. But bfloat has only one width.
    hint = did_you_mean(re.sub(r"^bf(loat)?\d\d$", "bfloat16", name), ITEMSIZES)
    raise ConfigError(
        f"{dtype!r} is not a dtype for weights.{hint} Give one of {', '.join(ITEMSIZES)}."
    )


def as_directory(directory: Any) -> Path:
    if not isinstance(directory, str | os.PathLike) or not os.fspath(directory):
        raise ConfigError(f"directory={directory!r} is not a path. Give a str or a Path.")
    if "://" in str(directory):
        raise ConfigError(f"directory={directory!r} is a URL. Give a path that all ranks share.")
    return Path(directory).expanduser().absolute()
