"""The shards that a rank of a model would hold, with no model and no torch. Pure."""

from collections.abc import Iterator

from pgkit.arguments import ITEMSIZES, as_weight_dtype
from pgkit.families.architecture import Architecture, kinds_of_layers, stages_of_layers
from pgkit.families.family import rows_of_layer
from pgkit.families.registry import FAMILIES
from pgkit.families.table import WeightRow, first_rows, last_rows
from pgkit.layout import Layout
from pgkit.tensors.box import Box
from pgkit.tensors.transfer.holdings import Block

_Cut = tuple[int, int]  # this rank's index, and the number of parts


def rank_blocks(
    model: Architecture, layout: Layout, rank: int, dtype: object = "bfloat16"
) -> list[Block]:
    """What `model_shards` gives on `rank`, for a layout that passes `check_layout`."""
    dtype, at = as_weight_dtype(dtype), layout.coords(rank)
    dense, expert = (at.tp, layout.tp), (at.expt_tp, layout.expt_tp)
    outer = end_rows(model, layout.pp, at.pp)
    blocks = [block for row in outer for block in _blocks(row, "", (), dense, dtype)]
    local = model.experts // layout.ep
    kinds = kinds_of_layers(model)
    rows = {kind: rows_of_layer(FAMILIES[model.family], model, kind) for kind in set(kinds)}
    # Megatron stacks the layers along a first axis only if they are all alike.
    alike = len(rows) == 1 and not (model.linear_layers or model.pattern)
    own = (layer for layer, stage in enumerate(stages_of_layers(model, layout)) if stage == at.pp)
    for layer in own:
        prefix = "decoder.layers." if alike else f"decoder.layers.{layer}."
        stack = ((layer, model.layers),) if alike else ()
        for row in rows[kinds[layer]]:
            if not row.per_expert:
                blocks += _blocks(row, prefix, stack, dense, dtype)
            for number in range(at.ep * local, (at.ep + 1) * local) if row.per_expert else ():
                blocks += _blocks(row, prefix, (*stack, (number, model.experts)), expert, dtype)
    return blocks


def end_rows(model: Architecture, pp: int, stage: int) -> list[WeightRow]:
    """A tied output layer is a second copy of the embedding, unless one stage has both."""
    rows = first_rows(model) * (stage == 0) + last_rows(model) * (stage == pp - 1)
    return list({row.key: row for row in rows}.values())


def _blocks(
    row: WeightRow, prefix: str, stack: tuple[_Cut, ...], cut: _Cut, dtype: str
) -> Iterator[Block]:
    index, parts = cut
    whole = (*(count for _, count in stack), *row.shape(parts))
    halves, dtype = 1 + row.gated, "float32" if row.float32 else dtype
    for half in range(halves):
        cuts = [*stack, *[(0, 1)] * (len(whole) - len(stack))]
        if row.split is not None:
            cuts[len(stack) + row.split] = half * parts + index, halves * parts
        shape = tuple(size // count for size, (_, count) in zip(whole, cuts, strict=True))
        offset = tuple(size * number for size, (number, _) in zip(shape, cuts, strict=True))
        yield Block(
            prefix + row.key, whole, Box(offset, shape), dtype, ITEMSIZES[dtype], row.padded
        )
