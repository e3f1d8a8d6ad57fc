"""Turn what a user passed to `Layout` into clean values, or say what would fit."""

import math
import operator
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence, Set
from typing import Any

from pgkit._errors import LayoutError, did_you_mean

DEFAULT_ORDER = "tp-cp-ep-dp-pp"
MAX_WORLD_SIZE = 2**28  # leaves room for every random stream to have its own 32-bit seed


def whole_number(name: str, value: Any, least: int = 1) -> int:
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


def check_divides(world_size: int, dense: Mapping[str, int], expert: Mapping[str, int]) -> None:
    step = math.lcm(math.prod(dense.values()), math.prod(expert.values()))
    for sizes in (dense, expert):
        product = math.prod(sizes.values())
        if world_size % product:
            below = max(world_size // step, 1) * step
            raise LayoutError(
                f"world_size={world_size} is not a multiple of {'*'.join(sizes)} = "
                f"{'*'.join(map(str, sizes.values()))} = {product}. "
                f"World sizes {below} and {below + step} fit."
            )


def full_order(order: object, sizes: Mapping[str, int]) -> str:
    """`order` in lower case, with the size-1 axes that it leaves out appended."""
    example = f"Join axes with '-', fastest first, as in {DEFAULT_ORDER!r}."
    if not isinstance(order, str):
        raise LayoutError(f"order={order!r} is not a string. {example}")
    axes = [axis.strip() for axis in order.lower().split("-")]
    for index, axis in enumerate(axes):
        if axis not in sizes:
            raise LayoutError(
                f"order={order!r} names {axis!r}, which is not an axis."
                f"{did_you_mean(axis, sizes)} {example}"
            )
        if axis in axes[:index]:
            raise LayoutError(f"order={order!r} names {axis!r} twice. {example}")
    absent = [axis for axis in sizes if axis not in axes]
    for axis in absent:
        if sizes[axis] > 1:
            raise LayoutError(
                f"order={order!r} leaves out {axis!r}, whose size is {sizes[axis]}. {example}"
            )
    return "-".join(axes + absent)
