"""Typed reads of a config's fields."""

import math
import reprlib
from collections.abc import Mapping
from typing import Any

import attrs

from pgkit.arguments import number_spelled, truth_spelled
from pgkit.errors import ConfigError

NO_EQUIVALENT = "changes the model, and Megatron has no equivalent."


@attrs.frozen
class Fields:
    """Typed reads of `values`, with errors that name the field."""

    values: Mapping[str, object]
    prefix: str = ""

    def get(self, name: str) -> Any:
        return self.values.get(name)

    def refuse(self, name: str, why: str) -> ConfigError:
        return ConfigError(f"{self.prefix}{name}={reprlib.repr(self.get(name))} {why}")

    def number(self, name: str, default: float | None = None, *, zero: bool = False) -> float:
        number = number_spelled(default if self.get(name) is None else self.get(name))
        if not (0 < number < math.inf or (zero and number == 0)):
            least = "of 0 or more" if zero else "above 0"
            raise self.refuse(name, f"is not valid. Give a number {least}.")
        return number

    def count(
        self, name: str, default: int | None = None, *, zero: bool = False, most: int = 2**30
    ) -> int:
        number = self.number(name, default, zero=zero)
        if not number.is_integer() or number > most:
            raise self.refuse(name, f"is not valid. Give a whole number up to {most}.")
        return int(number)

    def flag(self, name: str, default: bool = False) -> bool:
        value = default if self.get(name) is None else self.get(name)
        if (truth := truth_spelled(value)) is None:
            raise self.refuse(name, "is neither true nor false. Give one of those.")
        return truth

    def items(self, name: str) -> list[object]:
        if not isinstance(value := self.get(name) or [], list):
            raise self.refuse(name, "is not a list. Give one, or leave it out.")
        return value
