"""Which rank writes what. Pure."""

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from pgkit.checkpoint.storage.errors import CheckpointError
from pgkit.checkpoint.storage.keys import ADAPTER_ITEM
from pgkit.tensors.box import Box
from pgkit.tensors.coverage import tiling_fault
from pgkit.tensors.stacks import Stacks


class Candidate(NamedTuple):
    """A part of a tensor that a rank could write. An object is a tensor of no axes.

    Attributes:
        kind: A tensor's dtype. For an object, the checksum of its value if copies must be equal.
        main: Whether the rank is the main replica.
        exclusive: Whether a second main replica is a mistake.
        stacked_axes: How many of the first axes count layers or experts.
        stage: As in `Shard`. Only the lowest stage's candidates of a key are taken.
    """

    key: str
    shape: tuple[int, ...]
    kind: str
    box: Box
    nbytes: int
    main: bool
    exclusive: bool
    stacked_axes: int = 0
    stage: int = 0


def plan_writes(candidates: Sequence[Sequence[Candidate]]) -> list[list[int]]:
    """For each rank, which of its candidates to write. Replicas share the work, by bytes.

    Raises:
        CheckpointError: Unless the main replicas hold every element exactly once. A weight may
            be absent from some of a model's layers.
    """
    first: dict[str, Candidate] = {}
    holders: dict[tuple[str, Box], list[tuple[int, int]]] = defaultdict(list)
    mains: dict[tuple[str, Box], Candidate] = {}
    lowest: dict[str, int] = {}
    for each in (each for own in candidates for each in own if each.stage):
        lowest[each.key] = min(each.stage, lowest.get(each.key, each.stage))
    for place, own in enumerate(candidates):
        for index, candidate in enumerate(own):
            if candidate.stage > lowest.get(candidate.key, 0):
                continue
            _require_alike(first.setdefault(candidate.key, candidate), candidate)
            part = candidate.key, candidate.box
            holders[part].append((place, index))
            if candidate.main and candidate.exclusive and part in mains and candidate.box.numel:
                raise CheckpointError(
                    f"Two ranks claim the part of {candidate.key} at {candidate.box.offset}. "
                    "Give each its own offset or, if they hold equal copies, its own replica_id."
                )
            if candidate.main and (candidate.box.numel or not math.prod(candidate.shape)):
                mains[part] = candidate

    tiles: dict[str, list[Box]] = {key: [] for key in first}
    for key, box in mains:
        tiles[key].append(box)
    stacks = Stacks(part=ADAPTER_ITEM in first)
    held: dict[str, list[Box]] = defaultdict(list)
    for key, box in holders:
        stacked = first[key].stacked_axes
        stacks.add(key, first[key].shape[:stacked], box.offset[:stacked])
        held[key].append(box)
    for key, boxes in tiles.items():
        gaps = stacks.gaps(key, first[key].shape, first[key].stacked_axes, held[key])
        if fault := tiling_fault(first[key].shape, [*boxes, *gaps]):
            raise CheckpointError(
                f"The shards of {key} do not make up one tensor of shape {first[key].shape}: "
                f"{fault}. Check their offsets and replica_id, and that all ranks share the groups."
            )

    plan: list[list[int]] = [[] for _ in candidates]
    load = [0] * len(candidates)
    for part in sorted(mains, key=lambda part: (len(holders[part]), -mains[part].nbytes)):
        place, index = min(holders[part], key=lambda holder: load[holder[0]])
        plan[place].append(index)
        load[place] += mains[part].nbytes
    return [sorted(own) for own in plan]


def _require_alike(one: Candidate, other: Candidate) -> None:
    if (one.shape, one.kind) != (other.shape, other.kind):
        if one.box.offset[: one.stacked_axes] != other.box.offset[: one.stacked_axes]:
            raise CheckpointError(
                f"Layers disagree on {one.key}: {one.kind} of shape {one.shape}, or {other.kind} "
                f"of shape {other.shape}. To save each layer under a key of its own, pass "
                "metadata={'non_homogeneous_layers': True}."
            )
        raise CheckpointError(
            f"Ranks disagree on {one.key}: {one.kind} of shape {one.shape}, or {other.kind} of "
            f"shape {other.shape}. A value that differs by rank needs a ShardedTensor or "
            "ShardedObject with an offset of its own."
        )
