"""Sizes and lists of ranks: checked, divided, and written as runs for messages."""

import math
import operator
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence, Set

from pgkit.errors import LayoutError

MAX_WORLD_SIZE = 2**28  # leaves room for every random stream to have its own 32-bit seed
MAX_LOCAL_RANKS = 256


def spans(ranks: Iterable[int]) -> list[list[int]]:
    """Runs of consecutive ranks as [first, last], so that a large layout is a small message."""
    if isinstance(ranks, range) and ranks.step == 1:
        return [[ranks[0], ranks[-1]]]
    runs: list[list[int]] = []
    for rank in ranks:
        if runs and runs[-1][1] == rank - 1:
            runs[-1][1] = rank
        else:
            runs.append([rank, rank])
    return runs


def describe_ranks(ranks: Iterable[int]) -> str:
    """Ranks as a person would write them: '0-3, 7'."""
    return ", ".join(_in_words(ranks))


def name_ranks(ranks: Iterable[int]) -> str:
    ordered = sorted(ranks)
    return f"{'Ranks' if len(ordered) > 1 else 'Rank'} {describe_ranks(ordered)}"


def abbreviate(ranks: Sequence[int]) -> str:
    """A group in a few characters, whatever its size: '0-7', or '0, 8, ..., 56'."""
    runs = _in_words(ranks)
    return ", ".join(runs if len(runs) <= 4 else [*runs[:2], "...", runs[-1]])


def _in_words(ranks: Iterable[int]) -> list[str]:
    return [str(first) if first == last else f"{first}-{last}" for first, last in spans(ranks)]


def whole_number(name: str, value: object, least: int = 1) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise LayoutError(
            f"{name}={value!r} is a {type(value).__name__}. Give an int, {least} or more."
        )
    number = operator.index(value)
    if not least <= number <= MAX_WORLD_SIZE:
        raise LayoutError(
            f"{name}={number} is out of range. Give an int from {least} to {MAX_WORLD_SIZE}."
        )
    return number


def divisors(number: int) -> list[int]:
    small = [size for size in range(1, math.isqrt(number) + 1) if number % size == 0]
    return sorted({*small, *(number // size for size in small)})


def placement(ranks: Iterable[int]) -> Sequence[int]:
    if isinstance(ranks, str | bytes | Set | Mapping) or not isinstance(ranks, Iterable):
        raise LayoutError(
            f"ranks={ranks!r} is not a sequence of ranks. Give a list or range, like [4, 5, 6, 7]."
        )
    placed: Sequence[int]
    if isinstance(ranks, range):
        placed = ranks
        for end in (*ranks[:1], *ranks[-1:]):
            whole_number("rank", end, least=0)
    else:
        placed = tuple(whole_number("rank", rank, least=0) for rank in ranks)
        if repeated := [rank for rank, count in Counter(placed).items() if count > 1]:
            raise LayoutError(f"ranks repeats {repeated[:8]}. List each rank once.")
    if not placed:
        raise LayoutError("ranks is empty. List at least one rank.")
    return placed
