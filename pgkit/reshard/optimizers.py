"""The part of a `Resharder` that moves an optimizer's state."""

import itertools
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from contextlib import nullcontext
from typing import Any, NamedTuple

import attrs
import torch
from torch import Tensor

from pgkit.arguments import dtype_spelled
from pgkit.collections.collective import Collective, gather
from pgkit.errors import ConfigError, listed
from pgkit.reshard.errors import ReshardError
from pgkit.reshard.side import MAKE, RUN, Side
from pgkit.tensors.box import Box
from pgkit.tensors.coverage import tiling_fault
from pgkit.tensors.index import BoxIndex
from pgkit.tensors.optimizer import MASTER_PREFIX, PREFIX
from pgkit.tensors.optimizer_settings import matched_groups, merge_settings
from pgkit.tensors.optimizer_state import OptimizerTarget
from pgkit.tensors.shard import Shard
from pgkit.tensors.transfer.exchange import Exchange, block_of
from pgkit.tensors.transfer.holdings import Block
from pgkit.upstream.megatron.optimizers import grad_scalers

# To find weights that were set by hand takes this much memory for each element, at most.
_BYTES_TO_COMPARE, _LEAST_AT_ONCE = 8, 1024
_OF_A_GROUP = ("lr", "max_lr", "min_lr", "weight_decay", "wd_mult", "betas", "eps", "momentum")


class _Kinds(NamedTuple):
    """What one side has, on one rank or on all.

    Attributes:
        dtypes: Each weight's key, and its dtype.
        states: Each weight's key, and the name of each tensor that the optimizer keeps for it.
        inexact: The keys of the masters that are not stored in fp32.
        scalers: The classes of the loss scalers.
    """

    dtypes: set[tuple[str, str]]
    states: set[tuple[str, str]]
    inexact: set[str]
    scalers: set[str]


class Present(NamedTuple):
    """This rank's state on both sides, for one run."""

    held: list[Shard]
    target: OptimizerTarget | None
    settings: Mapping[str, Any]


@attrs.frozen(eq=False)
class StateMove:
    """A plan to move master weights and moments. It keeps no tensor.

    Attributes:
        rounded: The target's weights that are not sent, because their masters arrive whole: for
            each, by its number, the numbers of those masters and their places in it.
    """

    source: Side
    target: Side
    collective: Collective
    exchange: Exchange
    rounded: Mapping[int, list[tuple[int, tuple[slice, ...]]]]
    _planned: tuple[list[Block], list[Block]]
    _bucket_bytes: int

    @classmethod
    def plan(
        cls,
        sides: tuple[Side, Side],
        weights: tuple[list[Shard], list[Shard]],
        collective: Collective,
        bucket_bytes: int,
        one_vocabulary: bool,
    ) -> "StateMove":
        """All members call it, with the shards of the source's model and of the target's."""
        with collective.checking(MAKE):
            held, needed = (
                _shards_of(_place_for(*each)) for each in zip(sides, weights, strict=True)
            )
            own = list(map(_kinds, sides, weights, (held, needed)))
        by_rank = gather(own, collective.members.group()).values()
        source, target = map(_joined, zip(*by_rank, strict=True))
        _require_same_kinds(source, target)
        options: Any = {"bucket_bytes": bucket_bytes, "one_vocabulary": one_vocabulary}
        exchange = Exchange(held, needed, collective, **options)
        rounded = _whole_masters(weights[1], needed, source.inexact | target.inexact)
        planned = list(map(block_of, held)), list(map(block_of, needed))
        return cls(*sides, collective, exchange, rounded, planned, bucket_bytes)

    def prepare(self) -> Present:
        """All members call it. It raises on all, with nothing written, or on none."""
        source, target = self.source, self.target
        with self.collective.checking(RUN):
            held: list[Shard] = []
            settings = None
            if source.places:
                view = source.places.view
                at_once = max(self._bucket_bytes // _BYTES_TO_COMPARE, _LEAST_AT_ONCE)
                held, settings = view.read_optimizer(
                    source.optimizer, view.shards(), at_once=at_once
                )
            weights = target.places.view.shards() if target.places else []
            place = _place_for(target, weights)
            found = (held, _shards_of(place))
            for side, shards, planned in zip((source, target), found, self._planned, strict=True):
                if list(map(block_of, shards)) != planned:
                    raise ConfigError(
                        f"The {side.name}'s optimizer has other parameters or state than when the "
                        "plan was made. Make a new Resharder."
                    )
        by_rank = gather(settings, self.collective.members.group()).values()
        merged = merge_settings(filter(None, by_rank))
        with self.collective.checking(RUN):
            if place:
                _require_same_grouping(target.optimizer, weights, merged)
        return Present(held, place, merged)

    def run(self, present: Present, weights: Sequence[Tensor]) -> None:
        """`weights` are the target's. Those that are not `rounded` have arrived."""
        needed = [shard.tensor for shard in _shards_of(present.target)]
        with present.target.writing(present.settings) if present.target else nullcontext():
            self.exchange.run([shard.tensor for shard in present.held], needed)
            with torch.inference_mode():
                for number, masters in self.rounded.items():
                    for master, part in masters:
                        weights[number][part].copy_(needed[master])


def _place_for(side: Side, weights: list[Shard]) -> OptimizerTarget | None:
    return side.places.view.optimizer_target(side.optimizer, weights) if side.places else None


def _shards_of(place: OptimizerTarget | None) -> list[Shard]:
    return place.shards if place else []


def _kinds(side: Side, weights: list[Shard], state: list[Shard]) -> _Kinds:
    names = (shard.key.removeprefix(PREFIX).partition(".") for shard in state)
    masters = (shard for shard in state if shard.key.startswith(MASTER_PREFIX))
    return _Kinds(
        {(shard.key, dtype_spelled(shard.tensor.dtype)) for shard in weights},
        {(key, name) for name, _, key in names},
        {shard.key for shard in masters if not _is_float32(shard.tensor)},
        {type(scaler).__name__ for scaler in grad_scalers(side.optimizer)},
    )


def _is_float32(tensor: object) -> bool:
    """A master in a narrower form only shows itself as fp32."""
    return isinstance(tensor, Tensor) and tensor.dtype == torch.float32


def _joined(by_rank: Iterable[_Kinds]) -> _Kinds:
    return _Kinds(*(set().union(*sets) for sets in zip(*by_rank, strict=True)))


def _require_same_kinds(source: _Kinds, target: _Kinds) -> None:
    """Of the weights that both have. The planner refuses one that only the target has."""

    def of(key: str, pairs: set[tuple[str, str]]) -> str:
        return listed(sorted(value for other, value in pairs if other == key)) or "nothing"

    shared = {key for key, _ in source.dtypes} & {key for key, _ in target.dtypes}
    trained = {key for key, _ in source.states | target.states}
    if keys := {key for key, _ in source.dtypes ^ target.dtypes} & shared & trained:
        key = min(keys)
        raise ReshardError(
            f"{key} is {of(key, source.dtypes)} in the source and {of(key, target.dtypes)} in the "
            "target. Build both in one dtype, or change it through a checkpoint."
        )
    if keys := {key for key, _ in source.states ^ target.states} & shared:
        key = min(keys)
        raise ReshardError(
            f"For {key}, the source's optimizer keeps {of(key, source.states)}, and the target's "
            f"{of(key, target.states)}. Give both one kind of optimizer, and freeze them alike."
        )
    if source.scalers != target.scalers:
        held, needed = (listed(sorted(side.scalers)) or "none" for side in (source, target))
        raise ReshardError(
            f"The source's loss scaler is {held}, and the target's {needed}. Give both optimizers "
            "the same loss_scale."
        )


def _require_same_grouping(
    optimizer: object, weights: list[Shard], settings: Mapping[str, Any]
) -> None:
    """A parameter group can take only one value of each setting."""
    for _, _, match_of in matched_groups(optimizer, weights, settings, ()):
        first, *others = [match for match in match_of.values() if match] or [{}]
        for other, name in itertools.product(others, _OF_A_GROUP):
            if (one := first["settings"].get(name)) != (two := other["settings"].get(name)):
                raise ConfigError(
                    f"One of the target's parameter groups has weights with {name}={one} in the "
                    f"source, and others with {two}. Build both optimizers with the same groups."
                )


def _whole_masters(
    weights: Sequence[Shard], state: Sequence[Shard], inexact: set[str]
) -> dict[int, list[tuple[int, tuple[slice, ...]]]]:
    """As `StateMove.rounded`. A step rounds an fp32 master to its weight in the same way."""
    numbers: dict[str, dict[Box, int]] = defaultdict(dict)
    for number, shard in enumerate(state):
        if shard.key.startswith(MASTER_PREFIX) and shard.key not in inexact:
            numbers[shard.key.removeprefix(MASTER_PREFIX)][shard.box] = number
    indexes = {key: BoxIndex(list(boxes)) for key, boxes in numbers.items()}
    found = {}
    for number, weight in enumerate(weights):
        if index := indexes.get(weight.key):
            inside = [box for at, box in index.overlapping(weight.box) if box == index.boxes[at]]
            if not tiling_fault(
                weight.box.shape, [box.within(weight.box.offset) for box in inside]
            ):
                found[number] = [(numbers[weight.key][b], b.slices_in(weight.box)) for b in inside]
    return found
