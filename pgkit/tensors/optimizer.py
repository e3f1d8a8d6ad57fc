"""An optimizer's tensors as shards of whole tensors, the same under every layout.

Features reach them through `ModelView`. Nothing here communicates.
"""

import contextlib
import functools
import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import attrs
import torch
from torch import Tensor

from pgkit.errors import ConfigError
from pgkit.models.host import HOST
from pgkit.models.record import optimizer_record
from pgkit.tensors.box import Box
from pgkit.tensors.flat import boxes_of_range
from pgkit.tensors.fsdp import identity, local
from pgkit.tensors.kinds import kind_of
from pgkit.tensors.shard import Shard
from pgkit.upstream.megatron.optimizers import Slot, slots_by_optimizer

PREFIX = "optimizer.state."
MASTER_PREFIX = f"{PREFIX}fp32_param."


def optimizer_shards(
    optimizer: object, shards: Sequence[Shard], device: torch.device | None = None
) -> list[Shard]:
    """This rank's master weights and moments, as writable boxes of whole tensors.

    Keys are `optimizer.state.<name>.<the weight's key>`, as Megatron's are, where the name is
    `fp32_param` (16-bit weights only), `exp_avg`, `exp_avg_sq` or `momentum_buffer`. An optimizer
    that has not stepped gets the zero state that its first step would start from, on `device` if
    that is not where its weights now are. If it is offloaded, that state comes back with the rest.
    """
    owned = by_owner(shards)
    return [
        part
        for slot, tensors in state_by_slot(optimizer, device)
        for shard in shards_of(slot, owned)
        for name, tensor in tensors.items()
        for part in _cut(shard, slot, f"{PREFIX}{name}.{shard.key}", local(tensor))
    ]


def state_by_slot(
    optimizer: object, device: torch.device | None
) -> Iterator[tuple[Slot, dict[str, Tensor]]]:
    """The tensors that `optimizer_shards` cuts up, by their names."""
    for inner, slots in slots_by_optimizer(optimizer):
        kind, group_of = kind_of(inner), _groups_by_tensor(inner)
        if device and (away := optimizer_record(inner).offloaded):
            away.device = device  # an fp32 model that left first gave no sign of it
        for slot in slots:
            zeros = functools.partial(_zeros, inner, device or slot.stepped.device)
            tensors = kind.moments(slot.stepped, group_of[slot.stepped], zeros)
            is_narrow = slot.stepped.dtype != torch.float32  # or else its master is a mere copy
            if slot.is_master:
                tensors["fp32_param"] = slot.stepped
            elif (master := kind.own_master(slot.stepped)) is not None and is_narrow:
                tensors["fp32_param"] = master
            yield slot, tensors


@contextlib.contextmanager
def first_state_apart(optimizer: object) -> Iterator[Callable[[], None]]:
    """Take back the state that `optimizer_shards` makes in the block, where it would change the
    first step: that step copies master weights from the weights of then, and SGD does not dampen
    it. What this yields puts the state in again, for a caller that has filled it.
    """
    unstepped = [
        (inner, stepped)
        for inner, _ in slots_by_optimizer(optimizer)
        for stepped, group in _groups_by_tensor(inner).items()
        if not inner.state.get(stepped) and kind_of(inner).first_step_differs(stepped, group)
    ]
    taken: list[dict[str, Any]] = []

    def put_back() -> None:
        for (inner, stepped), state in zip(unstepped, taken, strict=True):
            inner.state[stepped].update(state)

    try:
        yield put_back
    finally:
        taken.extend(inner.state.pop(stepped, {}) for inner, stepped in unstepped)


def own_master_slots(optimizer: torch.optim.Optimizer, slots: Sequence[Slot]) -> list[Slot]:
    """The master weights that it has made for itself so far, those of frozen parameters too."""
    kind, slot_of = kind_of(optimizer), {slot.stepped: slot for slot in slots}
    return [
        attrs.evolve(slot, stepped=master, is_master=True)
        for stepped in _groups_by_tensor(optimizer)
        for slot in [slot_of.get(stepped) or Slot(stepped, 0, stepped, is_master=False)]
        if not slot.is_master and (master := kind.own_master(stepped)) is not None
    ]


def weight_name(shard: Shard) -> str:
    """The key, and which layer or expert of it."""
    return f"{shard.key}{list(shard.box.offset[: shard.stacked_axes])}"


def _zeros(optimizer: torch.optim.Optimizer, device: torch.device, like: Tensor) -> Tensor:
    if (away := optimizer_record(optimizer).offloaded) is None:
        return torch.zeros_like(like, device=device)
    away.loose.append(torch.zeros_like(like, device=HOST))
    return away.loose[-1]


def _cut(shard: Shard, slot: Slot, key: str, state: torch.Tensor) -> Iterator[Shard]:
    """The parts of `state` that belong to the elements of `shard`."""
    first = int(shard.tensor.storage_offset()) - int(local(slot.parameter).storage_offset())
    if slot.instance is None:
        view = state.detach().as_strided(
            shard.tensor.shape, shard.tensor.stride(), int(state.storage_offset()) + first
        )
        replica_id = (*shard.replica_id[:-1], 0) if slot.is_only_replica else shard.replica_id
        yield attrs.evolve(shard, key=key, tensor=view, owner=state, replica_id=replica_id)
        return
    # The last place counts data-parallel replicas, and these each hold a different part.
    replica_id = (*shard.replica_id[:-1], slot.instance)
    for part, view in _flat_parts(shard, slot, first, state.detach()):
        offset = tuple(a + b for a, b in zip(shard.box.offset, part.offset, strict=True))
        box = Box(offset, part.shape)
        yield attrs.evolve(shard, key=key, box=box, tensor=view, owner=state, replica_id=replica_id)


def _flat_parts(
    shard: Shard, slot: Slot, first: int, state: torch.Tensor
) -> Iterator[tuple[Box, torch.Tensor]]:
    """The boxes of `shard`, from its own origin, that a flat run of its parameter's state holds."""
    if shard.tensor.is_contiguous():
        outer, inner = shard.box.shape, Box.whole(shard.box.shape)
    else:  # some columns of the parameter, as with partition_dim=1 and a stride
        parameter, stacked = slot.parameter, shard.stacked_axes
        if not parameter.is_contiguous() or shard.tensor.stride()[stacked:] != parameter.stride():
            raise ConfigError(
                f"{shard.key} is saved in another order than its parameter has, which the "
                "distributed optimizer's flat shards cannot be mapped to. Set "
                "use_distributed_optimizer=False."
            )
        outer = (1,) * stacked + tuple(parameter.shape)
        inner, first = Box(boxes_of_range(outer, first, first + 1)[0].offset, shard.box.shape), 0
    start = max(slot.start, first)
    stop = min(slot.start + state.numel(), first + math.prod(outer))
    at = start - slot.start
    for run in boxes_of_range(outer, start - first, stop - first):
        if part := run.intersect(inner):
            view = state[at : at + run.numel].view(run.shape)[part.slices_in(run)]
            yield part.within(inner.offset), view
        at += run.numel


def by_owner(shards: Sequence[Shard]) -> dict[int, list[Shard]]:
    owned = defaultdict(list)
    for shard in shards:
        owned[identity(shard.owner)].append(shard)
    return owned


def shards_of(slot: Slot, owned: Mapping[int, list[Shard]]) -> list[Shard]:
    shards = owned.get(identity(slot.parameter), [])
    if not shards and slot.parameter.numel():
        raise ConfigError(
            f"The optimizer trains a parameter of shape {tuple(slot.parameter.shape)} that is not "
            "in the model's sharded state dict. Pass the optimizer with its own model."
        )
    return shards


def _groups_by_tensor(optimizer: torch.optim.Optimizer) -> dict[torch.Tensor, dict[str, object]]:
    return {stepped: group for group in optimizer.param_groups for stepped in group["params"]}
