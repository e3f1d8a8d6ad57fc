"""A whole model's weights: the language model's as its files have them, and the tower's."""

from collections import defaultdict
from collections.abc import Mapping

import attrs

from pgkit.arguments import Json
from pgkit.families.extra import extra
from pgkit.families.multimodal import multimodal_family
from pgkit.families.weights import Address, RowRun, Stored, Weight
from pgkit.families.writing import PART_OF
from pgkit.hf.files import TensorHeader
from pgkit.hf.pretrained import Pretrained
from pgkit.hf.vision.towers import tower_shapes

TOWER = "encoders.vision."  # how its keys begin in a checkpoint


def tower_weights(whole: Json) -> dict[str, Weight]:
    """By the tower's own names."""
    weights, names = {}, multimodal_family(whole).tower_names
    for key, shape in tower_shapes(whole).items():
        own, zeros = next(filter(key.startswith, names)), (0,) * len(shape)
        places = tuple(Stored(start + key.removeprefix(own), shape, zeros) for start in names[own])
        run = RowRun(Address(TOWER + key), shape, 0, shape[0], zeros, tuple(range(len(shape))))
        weights[key] = Weight(places[0].name, shape, (run,), places)
    return weights


def with_tower(text: Pretrained, headers: Mapping[str, TensorHeader] | None = None) -> Pretrained:
    """The export of the whole model that `text` is a part of, under its makers' names.

    Given the `headers` of files that weights are to be read from, experts keep their form there.
    """
    whole = text.config[PART_OF]
    family = multimodal_family(whole)

    def renamed(name: str) -> str:
        start = next(filter(name.startswith, family.text_names), None)
        return family.text_names[start] + name.removeprefix(start) if start else name

    own = _with_fused_experts(text.weights, headers) if family.fuses_experts else text.weights
    weights = [attrs.evolve(weight, name=renamed(weight.name)) for weight in own]
    weights += tower_weights(whole).values()
    narrowed = frozenset(map(renamed, text.narrowed))
    return attrs.evolve(text, weights=weights, narrowed=narrowed, is_whole=True)


def as_in_files(
    whole: Json, weights: list[Weight], headers: Mapping[str, TensorHeader]
) -> list[Weight]:
    """The language model's weights, in the form that these files have."""
    fuses = multimodal_family(whole).fuses_experts
    return _with_fused_experts(weights, headers) if fuses else weights


def _with_fused_experts(
    weights: list[Weight], headers: Mapping[str, TensorHeader] | None
) -> list[Weight]:
    """Qwen3-VL's makers put each expert's inputs first, and transformers 5 its outputs.

    Only the shape tells the two apart, so a square is as the installed transformers takes it.
    """
    parts: dict[str, list[Weight]] = defaultdict(list)
    for weight in weights:
        parts[weight.places[1].name if weight.of_experts else weight.name].append(weight)
    found = []
    for name, each in parts.items():
        if not each[0].of_experts or (headers is not None and name not in headers):
            found += each
            continue
        experts, outputs, inputs = shape = each[0].places[1].shape
        turned = headers is None or headers[name].shape != shape
        if outputs == inputs:
            turned = extra("transformers").__version__.startswith("4.")
        runs = []
        for weight in each:
            expert, row, _ = weight.places[1].offset
            offset, axes = ((expert, 0, row), (2, 1)) if turned else ((expert, row, 0), (1, 2))
            runs.append(weight.runs[0]._replace(offset=offset, axes=axes))
        shape = (experts, inputs, outputs) if turned else shape
        found.append(Weight(name, shape, tuple(runs), (Stored(name, shape, (0, 0, 0)),)))
    return found
