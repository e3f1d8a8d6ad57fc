"""Ranks as runs, for messages between ranks and to people."""

from collections.abc import Iterable, Sequence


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


def abbreviate(ranks: Sequence[int]) -> str:
    """A group in a few characters, whatever its size: '0-7', or '0, 8, ..., 56'."""
    runs = _in_words(ranks)
    return ", ".join(runs if len(runs) <= 4 else [*runs[:2], "...", runs[-1]])


def _in_words(ranks: Iterable[int]) -> list[str]:
    return [str(first) if first == last else f"{first}-{last}" for first, last in spans(ranks)]
