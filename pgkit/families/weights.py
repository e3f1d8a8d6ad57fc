"""Which of Megatron's tensors each Hugging Face weight is made of. It serves both directions."""

import math
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import attrs

from pgkit.errors import ConfigError
from pgkit.families.architecture import Architecture, LayerKind, kinds_of_layers
from pgkit.families.family import rows_of_layer
from pgkit.families.registry import FAMILIES
from pgkit.families.table import EMBEDDING, LM_HEAD, Part, WeightRow, first_rows, last_rows

Shape = tuple[int, ...]


class Address(NamedTuple):
    """One matrix or vector of a Megatron model. In a layer, `key` is relative to the layer."""

    key: str
    layer: int | None = None
    expert: int | None = None


class Stored(NamedTuple):
    """A place in a file: a weight lies at `offset` in the tensor `name`, which has `shape`."""

    name: str
    shape: Shape
    offset: Shape


class RowRun(NamedTuple):
    """`length` rows, from `start` on, of Megatron's tensor at `address`, which is `whole`.

    They lie at `offset` in a weight's grid, and `axes` has the grid's axis for each of their own.
    Given `columns`, a start and a length, the run has only those of a matrix.
    """

    address: Address
    whole: Shape
    start: int
    length: int
    offset: Shape
    axes: tuple[int, ...]
    columns: tuple[int, int] | None = None

    @property
    def block(self) -> tuple[Shape, Shape]:
        """Its offset and its shape in Megatron's tensor."""
        if self.columns:
            return (self.start, self.columns[0]), (self.length, self.columns[1])
        return (self.start, *(0 for _ in self.whole[1:])), (self.length, *self.whole[1:])


@attrs.frozen(eq=False)
class Weight:
    """A Hugging Face weight.

    Attributes:
        places: The forms that it takes on disk, the usual first.
        inner: An axis that counts two things, and how many there are of the inner one.
        float32: Whether it stays in fp32 in a 16-bit model.
        is_copy: Whether it repeats another weight, so that it is written but never read.
    """

    name: str
    shape: Shape
    runs: tuple[RowRun, ...]
    places: tuple[Stored, ...]
    inner: tuple[int, int] | None = None
    float32: bool = False
    is_copy: bool = False

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    @property
    def grid(self) -> Shape:
        """A view of it in which each run is a box."""
        if self.inner is None:
            return self.shape
        axis, size = self.inner
        return *self.shape[:axis], self.shape[axis] // size, size, *self.shape[axis + 1 :]

    @property
    def of_experts(self) -> bool:
        return self.runs[0].address.expert is not None


class Placed(NamedTuple):
    """A row in one layer or expert. `prefix` goes before its Hugging Face names."""

    row: WeightRow
    address: Address
    prefix: str = ""
    is_copy: bool = False

    def name_of(self, part: Part) -> str:
        return self.prefix + part.name.format(expert=self.address.expert)


def address_of(key: str, stacked: tuple[int, ...]) -> Address:
    """From a checkpoint key and its stacked indexes. Unlike layers have their number in the key."""
    found = re.fullmatch(r"decoder\.layers\.(?:(\d+)\.)?(.+)", key)
    if not found:
        return Address(key, None, *stacked[:1])
    indexes = (int(found[1]), *stacked) if found[1] else stacked
    return Address(found[2], *indexes[:2])


def placed_rows(model: Architecture) -> Iterator[Placed]:
    """Every row that has Hugging Face weights, in the model's order."""
    kinds, family = kinds_of_layers(model), FAMILIES[model.family]
    rows = {kind: rows_of_layer(family, model, kind) for kind in set(kinds)}
    yield from (Placed(row, Address(row.key)) for row in first_rows(model))
    for layer, kind in enumerate(kinds):
        for row, expert in _by_expert(model, rows[kind]):
            yield Placed(row, Address(row.key, layer, expert), f"model.layers.{layer}.")
    yield from (Placed(row, Address(row.key)) for row in last_rows(model) if row.key != EMBEDDING)
    for number in range(model.predictions):
        yield from _prediction(model, number, LayerKind(kinds[-1].sparse))


def _by_expert(model: Architecture, rows: list[WeightRow]) -> list[tuple[WeightRow, int | None]]:
    shared, own = ([r for r in rows if r.per_expert == x and not r.absent] for x in (False, True))
    of_experts = [(row, expert) for expert in range(model.experts) for row in own]
    return [*((row, None) for row in shared), *of_experts]


def prediction_names(model: Architecture, number: int) -> dict[str, str]:
    names = FAMILIES[model.family].prediction_names.items()
    return {part: name.format(number=number, layer=model.layers + number) for part, name in names}


def _prediction(model: Architecture, number: int, kind: LayerKind) -> Iterator[Placed]:
    names, key = prediction_names(model, number), f"mtp.layers.{number}"
    if not names or (number and names["enorm"] == prediction_names(model, 0)["enorm"]):
        raise ConfigError(
            f"mtp_num_layers={model.predictions} is more than a {model.family} model has. "
            f"Give {number}."
        )
    for part in ("enorm", "hnorm", "eh_proj", "final_layernorm"):
        columns = (2 * model.hidden,) if part == "eh_proj" else ()
        row = WeightRow(f"{key}.{part}.weight", {f"{names[part]}.weight": model.hidden}, columns)
        yield Placed(row, Address(row.key))
    for row, expert in _by_expert(model, rows_of_layer(FAMILIES[model.family], model, kind)):
        address = Address(f"{key}.transformer_layer.{row.key}", None, expert)
        yield Placed(row, address, f"{names['transformer_layer']}.")
    for part, row in (("embedding", first_rows(model)[0]), ("output_layer", last_rows(model)[1])):
        if part in names:
            copy = attrs.evolve(row, parts={f"{names[part]}.weight": model.vocab})
            yield Placed(copy, Address(row.key), is_copy=True)


def weights_of(model: Architecture) -> list[Weight]:
    """Every weight, in the model's order. A tied output layer has none."""
    by_name: dict[str, list[tuple[Placed, Part, int]]] = defaultdict(list)
    for placed in placed_rows(model):
        start = 0
        for part in placed.row.parts:
            by_name[placed.name_of(part)].append((placed, part, start))
            start += part.length
    weights = [
        (_transposed if parts[0][0].row.transposed else _weight)(model, name, parts)
        for name, parts in by_name.items()
    ]
    prefixes = FAMILIES[model.family].prefixes
    return [_with_prefix(weight, prefixes) for weight in weights] if prefixes else weights


def _with_prefix(weight: Weight, prefixes: Mapping[str, tuple[str, ...]]) -> Weight:
    for usual, own in prefixes.items():
        if weight.name.startswith(usual):
            places = [
                place._replace(name=prefix + place.name.removeprefix(usual))
                for prefix in own
                for place in weight.places
                if place.name.startswith(usual)
            ]
            return attrs.evolve(weight, name=places[0].name, places=tuple(places))
    return weight


def _weight(model: Architecture, name: str, parts: list[tuple[Placed, Part, int]]) -> Weight:
    (row, address, prefix, is_copy), _, before = parts[0]
    shape = (max(part.start + part.length for _, part, _ in parts), *row.columns)
    axes, zeros = tuple(range(len(shape))), (0,) * len(row.columns)
    runs = tuple(
        RowRun(placed.address, placed.row.shape(), start, part.length, (part.start, *zeros), axes)
        for placed, part, start in parts
    )
    if row.key.endswith("eh_proj.weight") and FAMILIES[model.family].predicts_hidden_first:
        half = model.hidden
        runs = tuple(
            runs[0]._replace(offset=(0, half - at), columns=(at, half)) for at in (0, half)
        )
    places = [Stored(name, shape, (0, *zeros))]
    if row.stacked_name and address.expert is None:
        places.append(Stored(prefix + row.stacked_name, shape, (0, *zeros)))
    elif row.stacked_name and address.expert is not None:
        whole, offset = (model.experts, *row.shape()), (address.expert, before, *zeros)
        places.append(Stored(prefix + row.stacked_name, whole, offset))
    if model.tied and row.key == EMBEDDING and not (is_copy or model.labels):
        places.append(Stored(LM_HEAD, shape, (0, 0)))
    return Weight(name, shape, runs, _also_bare(places), None, row.float32, is_copy)


def _transposed(model: Architecture, name: str, parts: list[tuple[Placed, Part, int]]) -> Weight:
    row = parts[0][0].row
    rows, *columns = whole = row.shape()
    shape, halves = (model.experts, *columns, rows), 1 + row.gated
    last, length = len(shape) - 1, rows // halves
    axes = (last, *range(1, last))
    runs = tuple(
        RowRun(placed.address, whole, half * length, length, offset[: last + halves], axes)
        for expert, (placed, _, _) in enumerate(parts)
        for half in range(halves)
        for offset in [(expert, *(0,) * last, half)]
    )
    places = _also_bare([Stored(name, shape, (0,) * len(shape))])
    return Weight(name, shape, runs, places, (last, 2) if row.gated else None)


def _also_bare(places: list[Stored]) -> tuple[Stored, ...]:
    """A model that is saved without its head has no prefix."""
    bare = (Stored(place.name.removeprefix("model."), *place[1:]) for place in places)
    return tuple(dict.fromkeys([*places, *bare]))
