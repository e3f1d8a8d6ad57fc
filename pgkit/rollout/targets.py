"""Which parts of the senders' weights a receiver's tensors stand for."""

import json
import operator
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from pgkit.arguments import dtype_spelled
from pgkit.errors import ConfigError, did_you_mean
from pgkit.families.weights import Weight
from pgkit.tensors.box import Box
from pgkit.tensors.transfer.holdings import Block

Slice = tuple[Tensor, Sequence[int]]
Targets = Mapping[str, Tensor | Slice | list[Slice]]


def catalogue_of(weights: Iterable[Weight]) -> bytes:
    """For each name that a receiver may ask for: its shape, and the weights that lie in it."""
    names: dict[str, list[object]] = defaultdict(list)
    for weight in weights:
        for place in weight.places:
            entry = (
                place.shape,
                place.offset,
                weight.name,
                weight.shape,
                weight.grid,
                weight.inner,
            )
            names[place.name].append(entry)
    return json.dumps(names).encode()


def wanted_blocks(targets: object, catalogue: bytes) -> Iterator[tuple[Block, Tensor]]:
    """Each with the view of a target that it is written to."""
    if not isinstance(targets, Mapping):
        raise ConfigError(f"targets is a {type(targets).__name__}. Give a dict of tensors by name.")
    names = json.loads(catalogue)
    for name, target in _one_by_one(targets):
        if name not in names:
            hint = did_you_mean(name, (each for each in names if f"model.{each}" not in names))
            raise ConfigError(f"The model has no {name!r}.{hint} Leave it out.")
        tensor, box = _slice_of(name, target, tuple(names[name][0][0]))
        for _, offset, key, shape, grid, inner in names[name]:
            stacked = len(offset) - len(shape)
            if part := box.intersect(Box(tuple(offset), (*(1,) * stacked, *shape))):
                view = tensor.detach()[part.slices_in(box)][(0,) * stacked]
                own = Box(part.within(offset).offset[stacked:], part.shape[stacked:])
                if inner:
                    own = _in_grid(name, own, *inner)
                    view = view.unflatten(inner[0], (-1, inner[1]))
                yield Block(key, tuple(grid), own, dtype_spelled(view.dtype), view.itemsize), view


def tensors_in(targets: object) -> dict[str, Tensor]:
    """Without their offsets. What is no tensor is left for `wanted_blocks` to refuse."""
    found: dict[str, Tensor] = {}
    seen = Counter[str]()
    for name, each in _one_by_one(targets) if isinstance(targets, Mapping) else ():
        seen[name] += 1
        for part in (each if isinstance(each, tuple | list) else [each])[:1]:
            if isinstance(part, Tensor):
                found[name if seen[name] == 1 else f"{name} (slice {seen[name]})"] = part
    return found


def weight_shapes(catalogue: bytes) -> dict[str, tuple[int, ...]]:
    """Each weight once, under its usual name."""
    entries = (entry for each in json.loads(catalogue).values() for entry in each)
    return {key: tuple(shape) for _, _, key, shape, _, _ in entries}


def main_gpu(tensors: Iterable[Tensor]) -> torch.device | None:
    """The one that holds most of their elements."""
    held = Counter[torch.device]()
    for tensor in tensors:
        if tensor.is_cuda:
            held[tensor.device] += tensor.numel()
    return max(held, key=held.__getitem__, default=None)


def require_own_memory(views: Mapping[Block, list[Tensor]]) -> None:
    first: dict[object, Block] = {}
    for block, view in ((block, view) for block, each in views.items() for view in each):
        place = (view.device, view.data_ptr(), view.shape, view.stride())
        if view.untyped_storage().nbytes() and (other := first.setdefault(place, block)) != block:
            raise ConfigError(
                f"The targets of {other.key} and {block.key} share memory, and the trainer's model "
                "has two weights there. Give each its own tensor."
            )


def _one_by_one(targets: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    """A name may have a list of slices."""
    for name, target in targets.items():
        several = isinstance(target, list) and target and isinstance(target[0], tuple | list)
        yield from ((name, each) for each in (target if several else [target]))


def _slice_of(name: str, target: Any, whole: tuple[int, ...]) -> tuple[Tensor, Box]:
    is_slice = isinstance(target, tuple | list) and len(target) == 2
    tensor, offsets = target if is_slice else (target, (0,) * len(whole))
    plain = isinstance(tensor, Tensor) and tensor.is_floating_point() and not tensor.is_meta
    if not plain or tensor.itemsize < 2:
        raise ConfigError(
            f"The target of {name} cannot hold weights. Give a floating-point tensor of 16 bits or "
            "more, or such a tensor and its offsets."
        )
    box = Box(tuple(map(operator.index, offsets)), tuple(tensor.shape))
    fits = len(box.offset) == len(box.shape) == len(whole) and all(
        0 <= start <= size - length
        for start, length, size in zip(box.offset, box.shape, whole, strict=True)
    )
    if not fits or not (is_slice or box.shape == whole):
        where = f" at {list(box.offset)}" if is_slice else ""
        raise ConfigError(
            f"{name} is {list(whole)}, and its target is {list(box.shape)}{where}. Give the whole "
            "tensor, or (tensor, offsets) for a slice that lies inside it."
        )
    return tensor, box


def _in_grid(name: str, box: Box, axis: int, size: int) -> Box:
    (start, odd), (length, rest) = divmod(box.offset[axis], size), divmod(box.shape[axis], size)
    if odd or rest:
        raise ConfigError(
            f"{name} is interleaved along axis {axis}. Cut it at multiples of {size}."
        )
    offset = (*box.offset[:axis], start, 0, *box.offset[axis + 1 :])
    return Box(offset, (*box.shape[:axis], length, size, *box.shape[axis + 1 :]))
