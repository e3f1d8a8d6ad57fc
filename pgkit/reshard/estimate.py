"""`plan_reshard`: the planner on a model's config, with no processes and no weights."""

from collections import Counter, defaultdict
from collections.abc import Mapping

import attrs

from pgkit.arguments import as_count, as_weight_dtype, require_layout, require_whole_weights
from pgkit.errors import ConfigError, LayoutError
from pgkit.families.architecture import Architecture, check_layout
from pgkit.families.blocks import rank_blocks
from pgkit.families.fields import read_architecture
from pgkit.layout import Layout
from pgkit.tensors.transfer.holdings import Block, Holdings
from pgkit.tensors.transfer.planner import pieces_of, routes
from pgkit.tensors.transfer.rounds import BUCKETS, DEFAULT_BUCKET_BYTES

MAX_RANKS = 2**16
MAX_BLOCKS = 2**21  # on one side, with replicas counted once

_Inventories = list[tuple[list[int], list[Block]]]


@attrs.frozen
class RankCost:
    """What one run costs one rank.

    Attributes:
        source_bytes: Its part of the source's weights.
        target_bytes: Its part of the target's weights.
        buffer_bytes: The most extra memory that the run can take.
        sent_bytes: What it sends.
        received_bytes: What it receives. It already holds the rest of its part of the target.
    """

    source_bytes: int
    target_bytes: int
    buffer_bytes: int
    sent_bytes: int
    received_bytes: int


@attrs.frozen
class ReshardPlan:
    """The result of `plan_reshard`. Printing it gives a table.

    Attributes:
        ranks: The cost to each rank of either side, by global rank.
    """

    ranks: Mapping[int, RankCost] = attrs.field(repr=lambda ranks: f"<{len(ranks)} ranks>")

    def __str__(self) -> str:
        lines = [f"{'GiB a rank':<10}{'ranks':>8}{'least':>10}{'most':>10}{'total':>12}"]
        for name in attrs.fields_dict(RankCost):
            sizes = [size / 2**30 for cost in self.ranks.values() if (size := getattr(cost, name))]
            lines.append(
                f"{name.removesuffix('_bytes'):<10}{len(sizes):>8}{min(sizes, default=0):>10.3f}"
                f"{max(sizes, default=0):>10.3f}{sum(sizes):>12.3f}"
            )
        return "\n".join(lines)


def plan_reshard(
    config: object,
    source: Layout,
    target: Layout,
    *,
    dtype: object = "bfloat16",
    target_dtype: object = None,
    bucket_bytes: int = DEFAULT_BUCKET_BYTES,
) -> ReshardPlan:
    """What a `Resharder` would hold, send and receive on each rank. It needs no processes.

    ```python
    plan = plan_reshard("config.json", Layout(1024, tp=8, pp=16), Layout(tp=16))
    plan.ranks[0].received_bytes
    ```

    Args:
        config: A transformers config, a dict, or the path of a config.json or its folder.
        source: The layout that is read, of at most 65,536 ranks.
        target: The layout that is written. Give it `ranks=` to put it apart from the source.
        dtype: Of the source's weights, such as `"bf16"` or `torch.float32`.
        target_dtype: Of the target's weights, if it differs.
        bucket_bytes: As for `Resharder`.

    Raises:
        ConfigError: The config is not one of a supported family.
        LayoutError: The model cannot take a layout. The message says what would fit.
    """
    bucket_bytes = as_count("bucket_bytes", bucket_bytes)
    model = read_architecture(config)
    held = _inventories("source", model, source, as_weight_dtype(dtype))
    needed = _inventories("target", model, target, as_weight_dtype(target_dtype or dtype))
    holding, needing = Holdings(held), Holdings(needed)
    pieces = (piece for block in needing.replica_set_of for piece in pieces_of(block, holding))
    sent: Counter[int] = Counter()
    received: Counter[int] = Counter()
    for route in routes(pieces, holding, needing):
        for sender, receiver, start, stop in route.shares():
            sent[sender] += stop - start
            received[receiver] += stop - start
    source_bytes, target_bytes = _bytes_by_rank(held), _bytes_by_rank(needed)
    return ReshardPlan(
        {
            rank: RankCost(
                source_bytes=source_bytes[rank],
                target_bytes=target_bytes[rank],
                buffer_bytes=min(BUCKETS * bucket_bytes, sent[rank] + received[rank]),
                sent_bytes=sent[rank],
                received_bytes=received[rank],
            )
            for rank in sorted({*source.ranks, *target.ranks})
        }
    )


def _inventories(name: str, model: Architecture, layout: Layout, dtype: str) -> _Inventories:
    require_layout(name, layout)
    if layout.world_size > MAX_RANKS:
        raise LayoutError(f"The {name} has {layout.world_size} ranks. Plan at most {MAX_RANKS}.")
    require_whole_weights(layout.gtp_remat, layout.expt_gtp_remat)
    check_layout(model, layout)
    replicas = defaultdict(list)
    for rank in layout.ranks:
        at = layout.coords(rank)
        replicas[at.pp, at.tp, (at.ep, at.expt_tp) if model.experts else None].append(rank)
    # A layer has about eight blocks on a rank, and an expert three.
    blocks = len(replicas) * model.layers // layout.pp * (8 + 3 * model.experts // layout.ep)
    if blocks > MAX_BLOCKS:
        raise ConfigError(
            f"The {name} has about {blocks} different shards, and the limit is {MAX_BLOCKS}. "
            "Plan the model with fewer layers, and scale the result."
        )
    return [(ranks, rank_blocks(model, layout, ranks[0], dtype)) for ranks in replicas.values()]


def _bytes_by_rank(inventories: _Inventories) -> Counter[int]:
    sizes: Counter[int] = Counter()
    for ranks, blocks in inventories:
        sizes.update(dict.fromkeys(ranks, sum(block.nbytes for block in blocks)))
    return sizes
