"""Which Hugging Face weights each of Megatron's tensors is made of. It serves both directions."""

import math
import re
from collections.abc import Iterator

import attrs

from pgkit._core.families.architecture import Architecture
from pgkit._core.families.registry import FAMILIES
from pgkit._core.families.table import EMBEDDING, LM_HEAD, WeightRow, ends

Shape = tuple[int, ...]


@attrs.frozen
class Address:
    """One matrix or vector of a Megatron model. In a layer, `key` is relative to the layer."""

    key: str
    layer: int | None = None
    expert: int | None = None


@attrs.frozen
class Stored:
    """A place in a file: a weight lies at `offset` in the tensor `name`, which has `shape`."""

    name: str
    shape: Shape
    offset: Shape


@attrs.frozen
class RowRun:
    """`length` rows that begin at `start` in a weight, and at `fused_start` in Megatron's."""

    start: int
    fused_start: int
    length: int


@attrs.frozen
class Weight:
    """A Hugging Face weight. `places` lists the forms that it takes on disk, the usual first."""

    name: str
    shape: Shape
    address: Address
    runs: tuple[RowRun, ...]
    places: tuple[Stored, ...]

    @property
    def numel(self) -> int:
        return math.prod(self.shape)


def address_of(key: str, stacked: tuple[int, ...]) -> Address:
    """From a checkpoint key and its stacked indexes. Unlike layers have their number in the key."""
    found = re.fullmatch(r"decoder\.layers\.(?:(\d+)\.)?(.+)", key)
    if not found:
        return Address(key)
    indexes = (int(found[1]), *stacked) if found[1] else stacked
    return Address(found[2], *indexes[:2])


def weights_of(model: Architecture) -> list[Weight]:
    """Every weight, in the model's order. A tied output layer has none."""
    embedding, norm, output = ends(model)
    placed = [(embedding, Address(embedding.key))]
    for layer in range(model.layers):
        rows = FAMILIES[model.family].layer(model, sparse=layer in model.moe_layers)
        for expert in (None, *range(model.experts)):
            own = (row for row in rows if row.per_expert == (expert is not None) and not row.absent)
            placed += [(row, Address(row.key, layer, expert)) for row in own]
    placed += [(row, Address(row.key)) for row in (norm, output) if row is not embedding]
    return [weight for row, address in placed for weight in _weights(model, row, address)]


def _weights(model: Architecture, row: WeightRow, address: Address) -> Iterator[Weight]:
    prefix = "" if address.layer is None else f"model.layers.{address.layer}."
    turns = model.kv_heads if row.fusion == "by_kv_head" else 1
    rows, before = row.shape()[0], 0
    for pattern, count in row.parts.items():
        name, length = prefix + pattern.format(expert=address.expert), count // turns
        runs = (RowRun(n * length, (n * rows + before) // turns, length) for n in range(turns))
        shape = (count, *row.columns)
        places = [Stored(name, shape, (0,) * len(shape))]
        if row.stacked_name and address.expert is None:
            places.append(attrs.evolve(places[0], name=prefix + row.stacked_name))
        elif row.stacked_name and address.expert is not None:
            whole, offset = (model.experts, *row.shape()), (address.expert, before, 0)
            places.append(Stored(prefix + row.stacked_name, whole, offset))
        # A model saved without its head has no prefix.
        places += [attrs.evolve(place, name=place.name.removeprefix("model.")) for place in places]
        if model.tied and row.key == EMBEDDING:
            places.append(attrs.evolve(places[0], name=LM_HEAD))
        yield Weight(name, shape, address, tuple(runs), tuple(dict.fromkeys(places)))
        before += count
