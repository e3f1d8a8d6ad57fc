"""Turn what a user passed to `Layout` into clean values, or say what would fit."""

import math
from collections.abc import Mapping

from pgkit._errors import LayoutError, did_you_mean
from pgkit._roles import DEFAULT_ORDER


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
