"""The errors that more than one package raises, and what their messages share."""

import difflib
import math
import re
from collections.abc import Collection, Iterable
from importlib import import_module

_ABSENCE_ATTRIBUTE = "_pgkit_absence"
_MAX_LENGTH = 200
# Words that Megatron leaves out of some names, or writes in two ways.
_SAME_WORD = {"model": "", "expert": "expt", "reduction": "reduce"}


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


def absence_error(message: str, kind: type[PgkitError] = GroupError) -> PgkitError:
    """For ranks that did not come, or went away. Other `GroupError`s are the caller's mistakes."""
    error = kind(message)
    setattr(error, _ABSENCE_ATTRIBUTE, True)
    return error


def is_absence(error: BaseException) -> bool:
    return hasattr(error, _ABSENCE_ATTRIBUTE)


def import_late(module: str, name: str) -> object:
    """For a package's `__getattr__`, from which Python would drop an `AttributeError` unseen."""
    try:
        return getattr(import_module(module), name)
    except AttributeError as error:
        raise ImportError(f"{name} cannot be imported from {module}: {error}") from error


def listed(names: Collection[object], most: int = 8) -> str:
    shown = ", ".join(map(str, list(names)[:most]))
    return shown if len(names) <= most else f"{shown} and {len(names) - most} more"


def did_you_mean(word: object, choices: Iterable[str]) -> str:
    """A sentence, with a leading space, that names the one choice that `word` misspells, or "".

    Overall likeness cannot tell a misspelling from the name of something else: `qwen2_moe` is very
    near `qwen3_moe`, and `max_lr` near `min_lr`. So names are compared word by word. Numbers must
    agree, and so must short words and first letters, which is where related names differ.
    """
    own = _words(str(word)[:_MAX_LENGTH])
    slips = {choice: _slips(own, _words(str(choice))) for choice in choices}
    fewest = min(slips.values(), default=math.inf)
    nearest = [choice for choice, count in slips.items() if count == fewest < math.inf]
    return f" Did you mean {nearest[0]!r}?" if len(nearest) == 1 else ""


def _words(name: str) -> list[str]:
    return re.findall(r"[^\W\d_]+|\d+", name.lower())


def _slips(first: list[str], second: list[str]) -> float:
    """How many words are misspelled; infinity if the names are those of two things."""

    def usual(words: list[str]) -> list[str]:
        return [kept for word in words if (kept := _SAME_WORD.get(word, word))]

    if "".join(first) == "".join(second):
        return 0
    for own, other in ((first, second), (usual(first), usual(second))):
        if len(own) == len(other) and all(map(_is_slip, own, other)):
            return max(1, sum(map(str.__ne__, own, other)))
    return math.inf


def _is_slip(first: str, second: str) -> bool:
    """Whether two words are equal, or one is the other with a typing mistake."""
    if first == second or first.isdigit() or second.isdigit():
        return first == second
    shorter, longer = sorted((len(first), len(second)))
    if sorted(first) == sorted(second):  # letters may be swapped
        return _edits(first, second) <= 2
    if first[0] != second[0]:
        return False
    if set(first) == set(second) or shorter > 7:  # letters may be doubled, or the word is long
        return _edits(first, second) <= 2
    return longer > 3 and _edits(first, second) == 1


def _edits(first: str, second: str) -> int:
    """How many letters must be added, dropped or changed."""
    if len(first) == len(second) and sum(map(str.__ne__, first, second)) == 1:
        return 1  # difflib may match a changed letter with its neighbour, and count two
    changes = difflib.SequenceMatcher(None, first, second).get_opcodes()
    return sum(max(b - a, d - c) for kind, a, b, c, d in changes if kind != "equal")
