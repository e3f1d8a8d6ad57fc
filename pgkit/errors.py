"""The errors that more than one package raises, and what their messages share."""

import math
import re
from collections.abc import Collection, Iterable

_MAX_LENGTH = 200
_ENDING = re.compile(r"(?<=\w{4})(tion|ing|ed|es|e|s)$")
# Megatron writes these in some names and not in others.
_SAME_WORD = {"model": "", "expert": "expt"}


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
    if first == second or first.isdigit() or second.isdigit():
        return first == second
    if _stem(first) == _stem(second):
        return True
    if sorted(first) == sorted(second) and _within(1, first, second):
        return True
    shorter, longer = sorted(map(len, (first, second)))
    return longer > 3 and first[0] == second[0] and _within(1 + (shorter > 7), first, second)


def _stem(word: str) -> str:
    """Without its ending and its doubled letters."""
    return re.sub(r"(.)\1+", r"\1", _ENDING.sub("", word))


def _within(edits: int, first: str, second: str) -> bool:
    """An edit adds, drops or changes a letter, or swaps two neighbours."""
    while first and second and first[0] == second[0]:
        first, second = first[1:], second[1:]
    if first == second or not edits:
        return first == second
    rests = [(first[1:], second), (first, second[1:]), (first[1:], second[1:])]
    if first[:2] == second[1::-1]:
        rests.append((first[2:], second[2:]))
    return any(_within(edits - 1, *rest) for rest in rests)
