"""Typed reads of a config's fields."""

from collections.abc import Mapping
from typing import Any

import attrs

from pgkit.arguments import as_count, as_flag, as_positive, refusal
from pgkit.errors import ConfigError

NO_EQUIVALENT = "changes the model, and Megatron has no equivalent."


@attrs.frozen
class Fields:
    """Typed reads of `values`, with errors that name the field. A null takes the default."""

    values: Mapping[str, object]
    prefix: str = ""

    def get(self, name: str, default: object = None) -> Any:
        value = self.values.get(name)
        return default if value is None else value

    def refuse(self, name: str, why: str) -> ConfigError:
        return refusal(self.prefix + name, self.get(name), why)

    def number(self, name: str, default: float | None = None, *, zero: bool = False) -> float:
        return as_positive(self.prefix + name, self.get(name, default), zero=zero)

    def count(
        self, name: str, default: int | None = None, *, zero: bool = False, most: int = 2**30
    ) -> int:
        return as_count(self.prefix + name, self.get(name, default), 0 if zero else 1, most)

    def flag(self, name: str, default: bool = False) -> bool:
        return as_flag(self.prefix + name, self.get(name, default))

    def items(self, name: str) -> list[object]:
        if not isinstance(value := self.get(name) or [], list):
            raise self.refuse(name, "is not a list. Give one, or leave it out.")
        return value
