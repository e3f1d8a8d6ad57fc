"""A model's sizes, and the layouts that they allow. Pure arithmetic."""

from collections.abc import Iterator
from typing import NamedTuple

import attrs

from pgkit.errors import LayoutError
from pgkit.layout import Layout
from pgkit.layout.ranks import divisors


class LayerKind(NamedTuple):
    """Layers of one kind have the same weights."""

    sparse: bool = False
    linear: bool = False
    mlp_only: bool = False


@attrs.frozen(kw_only=True, cache_hash=True)
class Architecture:
    """Everything that decides the shapes of a decoder's weights.

    Attributes:
        family: The `model_type`.
        ffn: The width of a dense layer's MLP.
        vocab: The real vocabulary, without padding.
        tied: Whether the output layer is the embedding.
        proj_bias: Whether attention's output projection has a bias.
        qk_norm: Whether each query and key head is normalised.
        experts: Per MoE layer; 0 in a dense model.
        moe_layers: The layers, counted from 0, that have experts in place of a dense MLP.
        shared_ffn: The width of the expert that every token passes through, or 0.
        shared_gate: Whether that expert has a gate of its own.
        expert_bias: Whether the routers add a bias to their scores when they choose.
        linear_layers: The layers that have the family's linear attention, such as a delta net.
        pattern: Of a `HybridModel`, whose layers each have only a mixer, attention or an MLP.
        labels: The outputs of a head that stands in place of the language model's, or 0.
        predictions: The layers of multi-token prediction that have been asked for.
        own_sizes: The fields that the family names in `sizes`. Read them with `size`.
        cuts: Each size that TP must divide, and what has it.
    """

    family: str
    layers: int
    hidden: int
    heads: int
    kv_heads: int
    head_size: int
    ffn: int
    vocab: int
    tied: bool = False
    qkv_bias: bool = False
    proj_bias: bool = False
    mlp_bias: bool = False
    qk_norm: bool = False
    experts: int = 0
    experts_per_token: int = 0
    expert_ffn: int = 0
    moe_layers: tuple[int, ...] = ()
    shared_ffn: int = 0
    shared_gate: bool = False
    expert_bias: bool = False
    linear_layers: tuple[int, ...] = ()
    pattern: str = ""
    labels: int = 0
    head_bias: bool = False
    predictions: int = 0
    own_sizes: tuple[tuple[str, int], ...] = ()
    cuts: tuple[tuple[str, int], ...] = ()

    def size(self, field: str) -> int:
        return dict(self.own_sizes)[field]


def kinds_of_layers(model: Architecture) -> list[LayerKind]:
    if model.pattern:
        return [LayerKind(x == "E", x == "M", x in "-E") for x in model.pattern]
    sparse, linear = set(model.moe_layers), set(model.linear_layers)
    return [LayerKind(layer in sparse, layer in linear) for layer in range(model.layers)]


def check_layout(architecture: Architecture, layout: Layout) -> None:
    """Raise `LayoutError`, with the sizes that would fit, if the model cannot take `layout`."""
    if problems := list(_problems(architecture, layout)):
        raise LayoutError(" ".join(problems))


def _problems(model: Architecture, layout: Layout) -> Iterator[str]:
    if reason := _against_tp(model, layout.tp):
        fits = [tp for tp in divisors(model.heads) if not _against_tp(model, tp)]
        yield f"tp={layout.tp} does not fit {reason}. Set tp to {one_of(fits)}."
    if layout.pp * (layout.vpp or 1) > model.layers:
        asked = f"pp*vpp = {layout.pp}*{layout.vpp}" if layout.vpp else f"pp={layout.pp}"
        yield (
            f"{asked} is more than the model's {model.layers} layers. "
            f"Set {'pp*vpp' if layout.vpp else 'pp'} to {model.layers} or less."
        )
    if layout.ep > 1 and not model.experts:
        yield f"ep={layout.ep} needs experts, and the model has none. Set ep to 1."
    elif model.experts % layout.ep:
        yield (
            f"ep={layout.ep} does not divide the model's {model.experts} experts. "
            f"Set ep to {one_of(divisors(model.experts))}."
        )
    if model.experts and model.mlp_bias and layout.expt_tp > 1:
        yield (
            f"expt_tp={layout.expt_tp} does not fit {model.family}, whose experts have biases that "
            "Megatron would add once on each rank. Set expt_tp to 1."
        )
    elif model.expert_ffn % layout.expt_tp:
        yield (
            f"expt_tp={layout.expt_tp} does not divide the experts' width, {model.expert_ffn}. "
            f"Set expt_tp to {one_of(divisors(model.expert_ffn))}."
        )


def _against_tp(model: Architecture, tp: int) -> str | None:
    if model.heads % tp:
        return f"the model's {model.heads} attention heads"
    # With fewer key-value heads than ranks, Megatron cuts the rows evenly and gathers the result.
    qkv_rows = (model.heads + 2 * model.kv_heads) * model.head_size
    if (model.kv_heads % tp and tp % model.kv_heads) or qkv_rows % tp:
        return f"the model's {model.kv_heads} key-value heads of size {model.head_size}"
    if model.ffn % tp and len(model.moe_layers) < model.layers:
        return f"the model's intermediate size, {model.ffn}"
    return next((f"the {size} of {name}" for name, size in model.cuts if size % tp), None)


def layers_per_chunk(architecture: Architecture, layout: Layout) -> tuple[int, ...]:
    """How many layers each chunk has, in model order: the index is `vp_stage * pp + pp_rank`.

    Spare layers go to the middle chunks first, since the ends have the embedding and the loss.
    """
    chunks = layout.pp * (layout.vpp or 1)
    each, spare = divmod(architecture.layers, chunks)
    start = min(1, chunks - 1 - spare)
    return tuple(each + (start <= chunk < start + spare) for chunk in range(chunks))


def stages_of_layers(architecture: Architecture, layout: Layout) -> list[int]:
    """The pipeline stage of each layer."""
    chunks = enumerate(layers_per_chunk(architecture, layout))
    return [chunk % layout.pp for chunk, count in chunks for _ in range(count)]


def padded_vocab(architecture: Architecture, tp: int) -> int:
    """The least vocabulary that holds the real one and divides by `tp`."""
    return -(-architecture.vocab // tp) * tp


def one_of(sizes: list[int]) -> str:
    *others, last = map(str, sizes[:16])
    return f"{', '.join(others)} or {last}" if others else last
