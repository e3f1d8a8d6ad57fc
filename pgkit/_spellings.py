"""The ways in which configs spell a dtype, a truth value or a count. It needs no torch."""

import contextlib
import operator
from typing import Any

from pgkit._errors import ConfigError

_SHORT_DTYPES = {
    "bf16": "bfloat16",
    "fp16": "float16",
    "16": "float16",
    "half": "float16",
    "fp32": "float32",
    "32": "float32",
    "float": "float32",
}
TRUTH = {"true": True, "yes": True, "on": True, "1": True}
TRUTH |= {"false": False, "no": False, "off": False, "0": False}
_MAX_COUNT = 2**63 - 1


def dtype_spelled(value: object) -> str:
    """torch's own name for a dtype, or for any spelling of one."""
    name = str(value).strip().lower().removeprefix("torch.")
    return _SHORT_DTYPES.get(name, name)


def as_flag(name: str, value: object, *, absent: bool = False) -> bool:
    """`value` as a bool. Python's own test would take the string "false" for true."""
    truth = absent if value is None else TRUTH.get(str(value).strip().lower())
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
