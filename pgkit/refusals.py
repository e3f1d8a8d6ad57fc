"""The one shape of a table of refused settings. docs/refused-settings.md lists the tables."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from pgkit.errors import ConfigError


class SettingsView:
    """A config's fields, and further facts that a table looks at, as attributes.

    A field that the installed version of the config lacks reads as `None`.
    """

    def __init__(self, config: object, **facts: object) -> None:
        vars(self).update(facts)
        self._config = config

    def __getattr__(self, name: str) -> Any:
        if isinstance(self._config, Mapping):
            return self._config.get(name)
        return getattr(self._config, name, None)


class Refusal(NamedTuple):
    """One row of a table.

    Attributes:
        names: The settings, separated by spaces.
        reason: Completes "name=value ...", and ends with the fix.
        applies: Whether the other settings call for the refusal.
        allowed: The values that are let through. The default is those that are false or zero.
    """

    names: str
    reason: str
    applies: Callable[[SettingsView], object] = lambda settings: True
    allowed: tuple[object, ...] | None = None


def refused_in(table: Iterable[Refusal], settings: SettingsView) -> Iterator[tuple[str, Refusal]]:
    """The name of each setting that a row refuses, and that row."""
    for row in table:
        for name in row.names.split():
            value = getattr(settings, name)
            is_set = bool(value) if row.allowed is None else value not in row.allowed
            if is_set and row.applies(settings):
                yield name, row


def refuse(table: Iterable[Refusal], settings: SettingsView) -> None:
    """Raise `ConfigError` for the first setting that a row refuses."""
    for name, row in refused_in(table, settings):
        raise ConfigError(f"{name}={getattr(settings, name)!r:.200} {row.reason}.")
