"""Whose `extra` a member gets, on the layout that saved it or on another."""

import functools
from typing import Any

import torch.distributed as dist

from pgkit.checkpoint.fingerprint import fingerprint
from pgkit.checkpoint.rng import same_places
from pgkit.checkpoint.storage.errors import CheckpointError
from pgkit.checkpoint.storage.reader import CheckingReader
from pgkit.layout import Coords, Layout

_AXES = ("dp", "pp", "cp", "tp")


def all_extras(reader: CheckingReader) -> dict[Coords, Any]:
    read = functools.cache(reader.read_object)
    return {at: read(key) for at, key in _saved_keys(reader).items()}


def own_extra(reader: CheckingReader, layout: Layout, *, resumes: bool) -> Any:
    """That of the saved members in this one's place, along each axis that has kept its size.

    Raises:
        CheckpointError: If those saved different values, and the load `resumes` their run.
    """
    assert reader.record is not None
    saved_on, keys = reader.record.layout, _saved_keys(reader)
    same_layout = same_places(saved_on, layout)
    if same_layout and (key := reader.record.extra[layout.ranks.index(dist.get_rank())]):
        return reader.read_object(key)
    if not keys:
        return None
    print_of = functools.cache(lambda key: fingerprint(reader.read_object(key)))

    def are_equal(among: dict[Coords, str]) -> bool:
        first, *others = dict.fromkeys(among.values())
        return all(print_of(other) == print_of(first) for other in others)

    here = layout.coords(dist.get_rank())
    changed = [axis for axis in _AXES if getattr(saved_on, axis) != getattr(layout, axis)]
    for axis in (axis for axis in _AXES if axis not in changed):
        alike = {at: key for at, key in keys.items() if getattr(at, axis) == getattr(here, axis)}
        if not alike and axis == "dp" and not are_equal(keys):
            return None  # the others each saved their own, and this replica none
        keys = alike or keys
    if are_equal(keys):
        return reader.read_object(next(iter(keys.values())))
    if not changed or not resumes:
        return None
    sizes = (f"{axis} {getattr(saved_on, axis)} is {getattr(layout, axis)}" for axis in changed)
    raise CheckpointError(
        f"The members that saved {reader.folder} gave different values as extra, and this layout "
        f"does not say whose is this rank's: {' and '.join(sizes)} here. Pass all_extras=True to "
        "get each of them by its coordinates, and share them out yourself, or weights_only=True "
        "to do without them."
    )


def _saved_keys(reader: CheckingReader) -> dict[Coords, str]:
    assert reader.record is not None
    layout, keys = reader.record.layout, reader.record.extra
    return {layout.coords(rank): key for rank, key in zip(layout.ranks, keys, strict=True) if key}
