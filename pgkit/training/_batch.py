"""Members check their microbatches together, and agree on the size of a step."""

import weakref
import zlib
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NoReturn

import attrs
import torch
import torch.distributed as dist

from pgkit._errors import ConfigError
from pgkit.collections import ProcessGroupCollection
from pgkit.collections._together import first_failure, gather
from pgkit.training._microbatch import Microbatch, read_microbatch
from pgkit.training._placement import Placement, Split

# For an unwrapped chunk, a higher room's own `check(microbatch, chunk)`, which raises if it is bad.
input_checks: "weakref.WeakKeyDictionary[torch.nn.Module, Callable[[Microbatch, Any], None]]" = (
    weakref.WeakKeyDictionary()
)


@attrs.frozen(eq=False)
class Item:
    """One pass through the model. Without a microbatch it is a filler that counts for nothing."""

    microbatch: Microbatch | None
    placement: Placement


@attrs.frozen
class Batch:
    """This rank's passes, and the whole step's tokens: all of them, and those in the loss."""

    items: list[Item]
    tokens: float
    loss_tokens: float
    has_fillers: bool


def agree_on_batch(
    microbatches: Iterable[Mapping[str, Any]],
    chunk: Any,
    groups: ProcessGroupCollection,
    *,
    needs_labels: bool,
) -> Batch:
    """One all-reduce. If any rank's input is bad, every member raises."""
    config, layout = chunk.config, groups.layout
    split = Split(layout.cp, groups.cp.rank(), layout.tp if config.sequence_parallel else 1)
    own: list[Microbatch] = []
    failure: Exception | None = None
    try:
        if isinstance(microbatches, Mapping):
            raise ConfigError("microbatches is a dict. Give a list of dicts.")
        for given in microbatches:
            microbatch = read_microbatch(given, chunk, needs_labels=needs_labels)
            if chunk in input_checks:
                input_checks[chunk](microbatch, chunk)
            own.append(microbatch)
    except Exception as error:
        failure = ConfigError(f"Microbatch {len(own)} cannot be used: {error}")
        failure.__cause__ = None if isinstance(error, ConfigError) else error
    placements = [Placement.of(microbatch, split) for microbatch in own]

    shapes = _fingerprint([(m.input_ids.shape, m.lengths) for m in own])
    sizes = [placement.index.numel() for placement in placements]
    sizes = sizes[:1] if len(set(sizes)) == 1 else sizes
    row = {
        "failed": failure is not None,
        "count": len(own),
        "tokens": sum(len(m.kept) for m in own),
        "loss_tokens": sum(float(m.weights.sum(dtype=torch.float64)) for m in own),
        "shapes": shapes,
        "least shapes": -shapes,
        "sizes": _fingerprint(sizes) if _experts_need_equal_sizes(config, groups) else 0,
    }
    table = torch.full((layout.dp, len(row)), -torch.inf, dtype=torch.float64)
    table[groups.dp.rank()] = torch.tensor(list(row.values()), dtype=torch.float64)
    table = table.to(groups.device)
    dist.all_reduce(table, dist.ReduceOp.MAX, groups._all_ranks())
    replicas = dict(zip(row, table.T.tolist(), strict=True))

    if any(replicas["failed"]):
        raise_together(failure, groups)
    if replicas["shapes"] != [-least for least in replicas["least shapes"]]:
        raise ConfigError(
            "Ranks of one data-parallel replica passed microbatches of different shapes. Choose "
            "them by groups.dp.rank(), and pass the same ones on its TP, CP and PP ranks."
        )
    if len(set(replicas["sizes"]) - {0}) > 1:
        raise ConfigError(
            "Data-parallel ranks that share experts passed microbatches of different sizes, which "
            f"moe_token_dispatcher_type={config.moe_token_dispatcher_type!r} cannot take here. "
            "Use 'alltoall', without moe_pad_expert_input_to_capacity."
        )
    count = _schedulable(int(max(replicas["count"])), config)
    filler = Item(None, Placement.empty(placements[0] if own else None, split))
    items = [*map(Item, own, placements), *[filler] * (count - len(own))]
    has_fillers = min(replicas["count"]) < count
    return Batch(items, sum(replicas["tokens"]), sum(replicas["loss_tokens"]), has_fillers)


def raise_together(failure: Exception | None, groups: ProcessGroupCollection) -> NoReturn:
    """Raise this rank's own `failure`, or else one that tells of the others'. All members call."""
    own = None if failure is None else f"{type(failure).__name__}: {failure}"
    ranks, first = first_failure(gather(own, groups._all_ranks()))
    raise failure or ConfigError(f"The step was given up, because ranks {ranks} met {first}")


def _fingerprint(value: object) -> int:
    return zlib.crc32(repr(value).encode()) + 1


def _experts_need_equal_sizes(config: Any, groups: ProcessGroupCollection) -> bool:
    if not getattr(config, "num_moe_experts", None):
        return False
    fixed = (
        config.moe_token_dispatcher_type == "allgather" or config.moe_pad_expert_input_to_capacity
    )
    peers = dist.get_process_group_ranks(groups.tp_ep)
    return bool(fixed) and len({groups.layout.coords(peer).dp for peer in peers}) > 1


def _schedulable(count: int, config: Any) -> int:
    """The interleaved schedule runs whole rounds of microbatches, then none or at least PP more."""
    if count and config.virtual_pipeline_model_parallel_size:
        round_size = config.microbatch_group_size_per_vp_stage
        while count < round_size or 0 < count % round_size < config.pipeline_model_parallel_size:
            count += 1
    return count
