"""Random state in a checkpoint."""

import random
from collections.abc import Iterable, Mapping
from contextlib import closing
from typing import Any, NamedTuple

import numpy as np
import torch.distributed as dist
from megatron.core.dist_checkpointing.mapping import ShardedObject
from torch.distributed import ProcessGroup

from pgkit.checkpoint.groups import CallGroups, resolve_call_groups
from pgkit.collections import ProcessGroupCollection
from pgkit.layout import Layout
from pgkit.rng.streams import RandomStreams, StreamState

RNG_KEY = "rng_state"


def get_rng_state(
    *,
    groups: ProcessGroupCollection | None = None,
    tp_group: ProcessGroup | None = None,
    pp_group: ProcessGroup | None = None,
    dp_cp_group: ProcessGroup | None = None,
) -> ShardedObject:
    """This rank's random state, as a Megatron `ShardedObject`. It does not communicate.

    The object's place is `(pp, tp, dp_cp)`. Data-parallel ranks are not replicas of each other
    here, because their expert streams differ. Its data has `streams`, which is
    `groups.rng.state_dict()`, and the states of the `python` and `numpy` global generators.

    Args:
        groups: The collection.
        tp_group: The tensor-parallel group, in place of the collection's.
        pp_group: The pipeline-parallel group, likewise.
        dp_cp_group: The data- and context-parallel group, likewise.
    """
    with closing(resolve_call_groups(None, groups, tp_group, pp_group, dp_cp_group)) as call:
        return rng_object(call.groups)


def rng_object(groups: ProcessGroupCollection) -> ShardedObject:
    numpy: object = np.random.get_state(legacy=False)
    state = {"streams": groups.rng.state_dict(), "python": random.getstate(), "numpy": numpy}
    return ShardedObject(RNG_KEY, state, *_place(groups), replica_id=0)


def rng_item(groups: ProcessGroupCollection) -> str:
    """Not Megatron's key, as the data is not in the form that its training script expects."""
    return f"pgkit.{ShardedObject(RNG_KEY, None, *_place(groups)).unique_key}"


def _place(groups: ProcessGroupCollection) -> tuple[tuple[int, ...], tuple[int, ...]]:
    axes = (groups.pp, groups.tp, groups.dp_cp)
    return tuple(axis.size() for axis in axes), tuple(axis.rank() for axis in axes)


def same_places(saved: Layout, present: Layout) -> bool:
    """Whether each member does the same work in both, on whichever global ranks."""
    sizes = ("world_size", "tp", "pp", "cp", "ep", "expt_tp", "vpp")
    if any(getattr(saved, size) != getattr(present, size) for size in sizes):
        return False
    ranks = zip(saved.ranks, present.ranks, strict=True)
    return saved.order == present.order or all(
        saved.coords(old) == present.coords(new) for old, new in ranks
    )


def restore_rng(call: CallGroups, state: Mapping[str, Any]) -> None:
    _load_streams(call, state["streams"])
    random.setstate(state["python"])
    np.random.set_state(state["numpy"])


class ProcessSeed(NamedTuple):
    """The seed of a rank's own generator, or `None` if its collection has streams."""

    stage_and_tp: tuple[int, int]
    seed: int | None


def process_seed(groups: ProcessGroupCollection) -> ProcessSeed:
    seed = None if groups.rng.seeded else groups.rng.initial_seed
    return ProcessSeed((groups.pp.rank(), groups.tp.rank()), seed)


def replicas_vary(seeds: Iterable[ProcessSeed]) -> bool:
    """Whether the script has seeded its replicas differently, as with `manual_seed(rank)`."""
    distinct = set(seeds)
    return len(distinct) > len({seed.stage_and_tp for seed in distinct})


def derive_rng(
    call: CallGroups, origin: Mapping[str, Any], iteration: int, seeded_apart: bool
) -> None:
    """Start afresh from the saved run's seed, without replaying its draws.

    Replicas that draw different numbers go on doing so: the saved job may have had only one.
    """
    groups = call.groups
    fresh = RandomStreams(lambda: groups.layout, dist.get_rank(), groups.device, StreamState())
    vary = origin["vary_across_replicas"] or groups.rng.state_dict()["vary_across_replicas"]
    vary = vary or (seeded_apart and not origin["seeded"])
    fresh.seed(origin["seed"], iteration=iteration, vary_across_replicas=vary)
    _load_streams(call, fresh.state_dict() | {"seeded": origin["seeded"]})


def _load_streams(call: CallGroups, streams: Mapping[str, object]) -> None:
    seeded = streams["seeded"] and not call.draws_from_process
    rng = call.groups.rng
    tracker = rng.state_dict()["tracker"] | streams["tracker"]  # a stream that it lacks goes on
    rng.load_state_dict({**streams, "seeded": seeded, "tracker": tracker})
