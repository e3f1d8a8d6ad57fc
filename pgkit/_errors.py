"""The errors that more than one room raises."""

from collections.abc import Collection, Iterable


class PgkitError(Exception):
    """The base of every error that pgkit raises."""


class LayoutError(PgkitError, ValueError):
    """The sizes, order, ranks or role asked for make no layout."""


class ConfigError(PgkitError, ValueError):
    """A setting or an argument has a value that pgkit cannot use."""


class GroupError(PgkitError, RuntimeError):
    """Process groups contradict each other, are closed, or could not be formed."""


class MissingGroupError(GroupError, AttributeError):
    """No source holds the group of a role.

    It is an `AttributeError` because Megatron probes a collection with `hasattr`.
    """


class GlobalReadError(PgkitError, RuntimeError):
    """Code read Megatron's global parallel state under `audit_globals(strict=True)`."""


class MissingExtraError(PgkitError, ImportError):
    """A package of the `hf` or `test` extra is not installed."""


def listed(names: Collection[object], most: int = 8) -> str:
    shown = ", ".join(map(str, list(names)[:most]))
    return shown if len(names) <= most else f"{shown} and {len(names) - most} more"


def did_you_mean(word: object, choices: Iterable[str]) -> str:
    """A sentence, with a leading space, that names the nearest choice; empty if none is near."""
    import difflib  # only an error pays for this import

    nearest = difflib.get_close_matches(str(word).lower()[:100], list(choices), n=1, cutoff=0.5)
    return f" Did you mean {nearest[0]!r}?" if nearest else ""
