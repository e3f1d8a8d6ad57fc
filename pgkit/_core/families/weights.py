"""Which Hugging Face weights each of Megatron's tensors is made of. It serves both directions."""

import math
import re
from collections.abc import Iterator

import attrs

from pgkit._core.families.architecture import Architecture
from pgkit._core.families.table import EMBEDDING, FAMILIES, FUSED_MOE_NAMES, MODEL_NAMES, OUTPUT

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
class Run:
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
    runs: tuple[Run, ...]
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
    table: list[Shape] = [(model.vocab, model.hidden)]
    weights = list(_weights(model, Address(EMBEDDING), table))
    for layer in range(model.layers):
        sparse = layer in model.moe_layers
        for key, shapes in _layer_shapes(model, sparse).items():
            weights += _weights(model, Address(key, layer), shapes)
        for expert in range(model.experts if sparse else 0):
            for key, shapes in _mlp_shapes("mlp.experts.experts", model, model.expert_ffn).items():
                weights += _weights(model, Address(key, layer, expert), shapes)
    weights += _weights(model, Address("decoder.final_layernorm.weight"), [(model.hidden,)])
    return weights if model.tied else [*weights, *_weights(model, Address(OUTPUT), table)]


def _linear(key: str, rows: list[int], columns: int, bias: bool) -> dict[str, list[Shape]]:
    shapes: dict[str, list[Shape]] = {f"{key}.weight": [(count, columns) for count in rows]}
    return shapes | {f"{key}.bias": [(count,) for count in rows]} if bias else shapes


def _mlp_shapes(key: str, model: Architecture, width: int) -> dict[str, list[Shape]]:
    return {
        **_linear(f"{key}.linear_fc1", [width, width], model.hidden, model.mlp_bias),
        **_linear(f"{key}.linear_fc2", [model.hidden], width, model.mlp_bias),
    }


def _layer_shapes(model: Architecture, sparse: bool) -> dict[str, list[Shape]]:
    queries, keys = model.heads * model.head_size, model.kv_heads * model.head_size
    router = _linear("mlp.router", [model.experts], model.hidden, bias=False)
    head_norms = ["q_layernorm", "k_layernorm"] if model.qk_norm else []
    return {
        "self_attention.linear_qkv.layer_norm_weight": [(model.hidden,)],
        **_linear("self_attention.linear_qkv", [queries, keys, keys], model.hidden, model.qkv_bias),
        **{f"self_attention.{norm}.weight": [(model.head_size,)] for norm in head_norms},
        **_linear("self_attention.linear_proj", [model.hidden], queries, model.proj_bias),
        "mlp.linear_fc1.layer_norm_weight": [(model.hidden,)],
        **(router if sparse else _mlp_shapes("mlp", model, model.ffn)),
    }


def _weights(model: Architecture, address: Address, shapes: list[Shape]) -> Iterator[Weight]:
    in_layer = address.layer is not None
    prefix = f"model.layers.{address.layer}." if in_layer else ""
    names = (FAMILIES[model.family].layer_names if in_layer else MODEL_NAMES)[address.key]
    # Megatron keeps each key-value head together with its queries.
    turns = model.kv_heads if len(names) == 3 else 1
    rows, before = sum(shape[0] for shape in shapes), 0
    for pattern, shape in zip(names, shapes, strict=True):
        name, length = prefix + pattern.format(expert=address.expert), shape[0] // turns
        runs = (
            Run(turn * length, (turn * rows + before) // turns, length) for turn in range(turns)
        )
        places = [Stored(name, shape, (0,) * len(shape))]
        if fused := FUSED_MOE_NAMES.get(address.key):
            places.append(attrs.evolve(places[0], name=prefix + fused))
            if address.expert is not None:
                whole = (model.experts, rows, shape[1])
                places[-1] = Stored(prefix + fused, whole, (address.expert, before, 0))
        # A model saved without its head has no prefix.
        places += [attrs.evolve(place, name=place.name.removeprefix("model.")) for place in places]
        if model.tied and address.key == EMBEDDING:
            places.append(attrs.evolve(places[0], name=MODEL_NAMES[OUTPUT][0]))
        yield Weight(name, shape, address, tuple(runs), tuple(dict.fromkeys(places)))
        before += shape[0]
