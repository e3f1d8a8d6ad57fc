"""The shards that a rank of a `GPTModel` would hold, with no model and no torch. Pure."""

from collections.abc import Iterator

import attrs

from pgkit._core.arguments import dtype_spelled
from pgkit._core.families.architecture import Architecture, layers_per_chunk, padded_vocab
from pgkit._core.families.table import EMBEDDING, OUTPUT
from pgkit._core.shards.box import Box
from pgkit._core.shards.transfer.holdings import Block
from pgkit._errors import ConfigError, did_you_mean
from pgkit.layout import Layout

_ITEMSIZES = {"float32": 4, "bfloat16": 2, "float16": 2}

_Cut = tuple[int, int]  # this rank's index, and the number of parts


@attrs.frozen
class _Weight:
    """`axis` is the one cut for TP. A gated weight is two, gate above up, and each is cut."""

    name: str
    shape: tuple[int, ...]
    axis: int | None = None
    gated: bool = False
    padded: bool = False


def dtype_name(dtype: object) -> str:
    """torch's name for a dtype that is given as one, or by either of its usual names."""
    name = dtype_spelled(dtype)
    if name not in _ITEMSIZES:
        raise ConfigError(
            f"{dtype!r} is not a dtype for weights.{did_you_mean(name, _ITEMSIZES)} "
            f"Give one of {', '.join(_ITEMSIZES)}."
        )
    return name


def rank_blocks(
    model: Architecture, layout: Layout, rank: int, dtype: object = "bfloat16"
) -> list[Block]:
    """What `model_shards` gives on `rank`, for a layout that passes `check_layout`.

    Experts' blocks have `.experts.` in their keys.
    """
    dtype, at = dtype_name(dtype), layout.coords(rank)
    dense, expert = (at.tp, layout.tp), (at.expt_tp, layout.expt_tp)
    blocks: list[Block] = []
    for weight in _ends(model, layout, at.pp):
        blocks += _blocks(weight, "", (), dense, dtype)
    local_experts = model.experts // layout.ep
    # Megatron stacks the layers along a first axis only if they are all alike.
    alike = len(model.moe_layers) in (0, model.layers)
    for layer in _own_layers(model, layout, at.pp):
        prefix = "decoder.layers." if alike else f"decoder.layers.{layer}."
        stack = ((layer, model.layers),) if alike else ()
        for weight in _attention_and_norms(model):
            blocks += _blocks(weight, prefix, stack, dense, dtype)
        if layer not in model.moe_layers:
            for weight in _mlp(model, model.ffn):
                blocks += _blocks(weight, f"{prefix}mlp.", stack, dense, dtype)
            continue
        router = _Weight("mlp.router.weight", (model.experts, model.hidden))
        blocks += _blocks(router, prefix, stack, dense, dtype)
        for number in range(at.ep * local_experts, (at.ep + 1) * local_experts):
            place = (*stack, (number, model.experts))
            for weight in _mlp(model, model.expert_ffn):
                blocks += _blocks(weight, f"{prefix}mlp.experts.experts.", place, expert, dtype)
    return blocks


def _own_layers(model: Architecture, layout: Layout, stage: int) -> Iterator[int]:
    first = 0
    for chunk, count in enumerate(layers_per_chunk(model, layout)):
        if chunk % layout.pp == stage:
            yield from range(first, first + count)
        first += count


def _ends(model: Architecture, layout: Layout, stage: int) -> Iterator[_Weight]:
    table = padded_vocab(model, layout.tp), model.hidden
    last = stage == layout.pp - 1
    if stage == 0 or (last and model.tied):
        yield _Weight(EMBEDDING, table, axis=0, padded=True)
    if last:
        yield _Weight("decoder.final_layernorm.weight", (model.hidden,))
    if last and not model.tied:
        yield _Weight(OUTPUT, table, axis=0, padded=True)


def _all_biases(model: Architecture) -> bool:
    """Megatron has one switch for them. Those that the model lacks are there, as zeros."""
    return model.proj_bias or model.mlp_bias


def _attention_and_norms(model: Architecture) -> Iterator[_Weight]:
    hidden, queries = model.hidden, model.heads * model.head_size
    yield _Weight("self_attention.linear_qkv.layer_norm_weight", (hidden,))
    yield _Weight("self_attention.linear_qkv.weight", (model.qkv_rows, hidden), axis=0)
    yield _Weight("self_attention.linear_proj.weight", (hidden, queries), axis=1)
    yield _Weight("mlp.linear_fc1.layer_norm_weight", (hidden,))
    if model.qkv_bias or _all_biases(model):
        yield _Weight("self_attention.linear_qkv.bias", (model.qkv_rows,), axis=0)
    if _all_biases(model):
        yield _Weight("self_attention.linear_proj.bias", (hidden,))
    if model.qk_norm:
        yield _Weight("self_attention.q_layernorm.weight", (model.head_size,))
        yield _Weight("self_attention.k_layernorm.weight", (model.head_size,))


def _mlp(model: Architecture, width: int) -> Iterator[_Weight]:
    yield _Weight("linear_fc1.weight", (2 * width, model.hidden), axis=0, gated=True)
    yield _Weight("linear_fc2.weight", (model.hidden, width), axis=1)
    if _all_biases(model):
        yield _Weight("linear_fc1.bias", (2 * width,), axis=0, gated=True)
        yield _Weight("linear_fc2.bias", (model.hidden,))


def _blocks(
    weight: _Weight, prefix: str, stack: tuple[_Cut, ...], cut: _Cut, dtype: str
) -> Iterator[Block]:
    index, parts = cut
    whole = (*(count for _, count in stack), *weight.shape)
    halves = 2 if weight.gated else 1
    for half in range(halves):
        cuts = [*stack, *[(0, 1)] * len(weight.shape)]
        if weight.axis is not None:
            cuts[len(stack) + weight.axis] = half * parts + index, halves * parts
        shape = tuple(size // count for size, (_, count) in zip(whole, cuts, strict=True))
        offset = tuple(size * number for size, (number, _) in zip(shape, cuts, strict=True))
        box = Box(offset, shape)
        yield Block(prefix + weight.name, whole, box, dtype, _ITEMSIZES[dtype], weight.padded)
