"""An optimizer's state in terms of the whole model, the same under every layout.

`optimizer_shards` gives the tensors. `optimizer_settings` gives the rest as plain values: gather
it from all ranks, `merge_settings`, and `load_optimizer_settings` on any layout. Each takes the
model's shards, from `model_shards`. None communicates.
"""

import contextlib
import math
from collections import defaultdict
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from typing import Any

import attrs
import torch

from pgkit.emulation import cpu
from pgkit.errors import ConfigError
from pgkit.models.host import HOST
from pgkit.models.record import optimizer_record
from pgkit.tensors import fused_adam
from pgkit.tensors.aliases import match_keys
from pgkit.tensors.box import Box
from pgkit.tensors.flat import boxes_of_range
from pgkit.tensors.shard import Shard
from pgkit.upstream.megatron.optimizers import Slot, grad_scalers, slots_by_optimizer
from pgkit.upstream.torch.copies import to_host

PREFIX = "optimizer.state."
MASTER_PREFIX = f"{PREFIX}fp32_param."

# These follow from the layout or the machine, not from the run.
_LOCAL_SETTINGS = {"params", "param_names", "step", "is_expert_parallel"}
_LOCAL_SETTINGS |= {"foreach", "fused", "capturable", "differentiable"}
_GROUP_KIND = ("wd_mult", "lr_mult", "is_decoupled_lr", "default_config")


def optimizer_shards(
    optimizer: object, shards: Sequence[Shard], device: torch.device | None = None
) -> list[Shard]:
    """This rank's master weights and moments, as writable boxes of whole tensors.

    Keys are `optimizer.state.<name>.<the weight's key>`, as Megatron's are, where the name is
    `fp32_param` (16-bit weights only), `exp_avg`, `exp_avg_sq` or `momentum_buffer`. An optimizer
    that has not stepped gets the zero state that its first step would start from, on `device` if
    that is not where its weights now are. If it is offloaded, that state comes back with the rest.
    """
    owned = _by_owner(shards)
    found: list[Shard] = []
    for inner, slots in slots_by_optimizer(optimizer):
        group_of = _groups_by_tensor(inner)
        for slot in slots:
            tensors = _moments(inner, group_of[slot.stepped], slot.stepped, device)
            if slot.is_master:
                tensors["fp32_param"] = slot.stepped
            elif fused_adam.keeps_master(inner, slot.stepped):
                tensors["fp32_param"] = fused_adam.own_master(inner, slot.stepped)
            for shard in _shards_of(slot, owned):
                for name, tensor in tensors.items():
                    found += _cut(shard, slot, f"{PREFIX}{name}.{shard.key}", tensor)
    return found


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
        if not inner.state.get(stepped)
        and (fused_adam.keeps_master(inner, stepped) or group.get("dampening"))
    ]
    taken: list[dict[str, Any]] = []

    def put_back() -> None:
        for (inner, stepped), state in zip(unstepped, taken, strict=True):
            inner.state[stepped].update(state)

    try:
        yield put_back
    finally:
        taken.extend(inner.state.pop(stepped, {}) for inner, stepped in unstepped)


def optimizer_settings(optimizer: object, shards: Sequence[Shard]) -> dict[str, object]:
    """This rank's view of the step counts, parameter-group settings and loss scale."""
    owned = _by_owner(shards)
    groups: list[dict[str, object]] = []
    for inner, slots in slots_by_optimizer(optimizer):
        for group, weights_of in _weights_by_group(inner, slots, owned):
            terms = {"settings": plain_settings(group), "defaults": plain_settings(inner.defaults)}
            # torch's Adam does not count a step in which a parameter had no gradient.
            by_step: dict[int, list[str]] = defaultdict(list)
            states = (inner.state.get(stepped, {}) for stepped in weights_of)
            steps = (torch.as_tensor(state.get("step", group.get("step", 0))) for state in states)
            for step, weights in zip(to_host(steps), weights_of.values(), strict=True):
                by_step[int(step)] += weights
            groups += [terms | {"step": s, "weights": w} for s, w in by_step.items()]
    scalers = [
        {name: v.item() if torch.is_tensor(v) else v for name, v in scaler.state_dict().items()}
        for scaler in grad_scalers(optimizer)
    ]
    return {"groups": groups, "loss_scaler": scalers[0] if scalers else {}}


def plain_settings(group: Mapping[str, object]) -> dict[str, object]:
    return {name: _plain(value) for name, value in group.items() if name not in _LOCAL_SETTINGS}


def merge_settings(views: Iterable[Mapping[str, Any]]) -> dict[str, object]:
    """The whole model's settings, out of every rank's `optimizer_settings`."""
    merged: list[dict[str, Any]] = []
    scaler: dict[str, object] = {}
    for view in views:
        scaler = scaler or view["loss_scaler"]
        for group in view["groups"]:
            terms = {name: group[name] for name in ("settings", "defaults", "step")}
            same = next((g for g in merged if all(g[k] == v for k, v in terms.items())), None)
            if same is None:
                merged.append(same := {**terms, "weights": set()})
            same["weights"].update(group["weights"])
    groups = [group | {"weights": sorted(group["weights"])} for group in merged]
    return {"groups": groups, "loss_scaler": scaler}


def load_optimizer_settings(
    optimizer: object,
    shards: Sequence[Shard],
    settings: Mapping[str, Any],
    leave: Container[str] = (),
    *,
    keep_own: bool = False,
) -> None:
    """Give each parameter group the settings and step that its weights had.

    Call `optimizer_shards` first. Groups are matched by weight because they differ between
    layouts: experts have their own only under expert parallelism. A weight that `settings` lacks,
    or whose `weight_name` is in `leave`, keeps its step count. With `keep_own`, the groups get
    only the step counts.
    """
    for inner, group, match_of in matched_groups(optimizer, shards, settings, leave):
        match = next(filter(None, match_of.values()), None)
        match = match or _of_same_kind(group, settings["groups"], has_weights=bool(match_of))
        if match is None:
            continue
        for name in () if keep_own else match["settings"].keys() & group.keys():
            group[name] = _like(group[name], match["settings"][name])
        if "betas" in group and not _counts_steps_by_tensor(inner):
            group["step"] = match["step"]
        for stepped in group["params"]:
            state, own = inner.state.get(stepped, {}), match_of.get(stepped, match)
            if own and "step" in state:
                state["step"] = torch.full_like(state["step"], own["step"])
    if settings["loss_scaler"]:
        for scaler in grad_scalers(optimizer):
            _load_scaler(scaler, settings["loss_scaler"])


def scale_by_group(settings: Mapping[str, Any]) -> None:
    """Correct the first release's settings, if every Megatron group has the same decay or rate.

    It left each group's `wd_mult` and `max_lr` for a scheduler to apply.
    """
    groups = [group["settings"] for group in settings["groups"]]
    if not all({"wd_mult", "max_lr", "weight_decay", "lr"} <= group.keys() for group in groups):
        return
    decays, rates = ({group[name] for group in groups} for name in ("weight_decay", "lr"))
    plain_decays = {group["weight_decay"] for group in groups if group["wd_mult"] in (0, 1)}
    plain_rates = {group["max_lr"] for group in groups if group.get("default_config", True)}
    for group in groups:
        if len(decays) == 1 and decays == plain_decays:
            group["weight_decay"] *= group["wd_mult"]
        if len(rates) == 1 and rates == plain_rates:
            group["lr"] = group["max_lr"]


def groups_in_settings(
    optimizer: object, shards: Sequence[Shard], settings: Mapping[str, object]
) -> list[bool]:
    """For each parameter group, whether `settings` has any of the weights that it has here."""
    return [
        any(match_of.values()) for *_, match_of in matched_groups(optimizer, shards, settings, ())
    ]


def weight_name(shard: Shard) -> str:
    """The key, and which layer or expert of it."""
    return f"{shard.key}{list(shard.box.offset[: shard.stacked_axes])}"


def matched_groups(
    optimizer: object, shards: Sequence[Shard], settings: Mapping[str, Any], leave: Container[str]
) -> Iterator[tuple[torch.optim.Optimizer, dict[str, Any], dict[torch.Tensor, Any]]]:
    """Each torch optimizer's groups, with the saved group of each of their tensors, or `None`."""
    owned = _by_owner(shards)
    group_of = {weight: group for group in settings["groups"] for weight in group["weights"]}
    names = match_keys(map(weight_name, shards), group_of)
    saved_for = {own: group_of[saved] for own, saved in names.items() if own not in leave}
    for inner, slots in slots_by_optimizer(optimizer):
        for group, weights_of in _weights_by_group(inner, slots, owned):
            match_of = {
                stepped: next(filter(None, map(saved_for.get, weights)), None)
                for stepped, weights in weights_of.items()
            }
            yield inner, group, match_of


def _of_same_kind(
    group: Mapping[str, object], saved_groups: Iterable[Any], has_weights: bool
) -> Any:
    """Megatron's group must agree across ranks, though its saved weights may all be on others."""
    if has_weights and not any(name in group for name in _GROUP_KIND):
        return None
    overridden = has_weights and not group.get("default_config", True)
    for saved in saved_groups:
        own_rates = ["max_lr", "min_lr"] & saved["settings"].keys() if overridden else ()
        if all(saved["settings"].get(n) == group.get(n) for n in (*_GROUP_KIND, *own_rates)):
            return saved
    return None


def _plain(value: Any) -> object:
    """A learning rate or a beta may be a tensor, and no tensor travels by pickle."""
    if type(value) in (tuple, list):
        return type(value)(map(_plain, value))
    return value.tolist() if torch.is_tensor(value) else value


def _like(own: Any, saved: Any) -> Any:
    if type(own) in (tuple, list) and type(saved) in (tuple, list) and len(own) == len(saved):
        return type(saved)(map(_like, own, saved))
    if torch.is_tensor(own) and saved is not None:
        return torch.as_tensor(saved, dtype=own.dtype, device=own.device).clone()
    return saved


def _counts_steps_by_tensor(optimizer: object) -> bool:
    """torch's Adam does. Transformer Engine's and Apex's count by group."""
    return isinstance(optimizer, torch.optim.Adam | torch.optim.AdamW)


def _moments(
    optimizer: torch.optim.Optimizer,
    group: dict[str, object],
    stepped: torch.Tensor,
    device: torch.device | None,
) -> dict[str, torch.Tensor]:
    kind = type(optimizer).__name__
    if _counts_steps_by_tensor(optimizer) or kind == "FusedAdam":
        names = ["exp_avg", "exp_avg_sq", *(["max_exp_avg_sq"] if group.get("amsgrad") else [])]
    elif isinstance(optimizer, torch.optim.SGD) or kind == "FusedSGD":
        names = ["momentum_buffer"] if group["momentum"] else []
    else:
        raise ConfigError(
            f"pgkit cannot map the state of {kind}. Use Adam or SGD, or leave the optimizer out."
        )
    state, away = optimizer.state[stepped], optimizer_record(optimizer).offloaded

    def zeros(like: torch.Tensor) -> torch.Tensor:
        if away is None:
            return torch.zeros_like(like, device=device or stepped.device)
        away.device = device or away.device  # an fp32 model that left first gave no sign of it
        away.loose.append(torch.zeros_like(like, device=HOST))
        return away.loose[-1]

    if kind == "FusedAdam":
        fused_adam.require_plain_state(optimizer, stepped)
        if not state:
            for name, first in fused_adam.first_state(optimizer, stepped).items():
                state[name] = zeros(first).copy_(first)
    for name in names:
        if state.get(name) is None:
            state[name] = zeros(stepped)
    if _counts_steps_by_tensor(optimizer) and "step" not in state:
        step = torch.zeros((), device=HOST)
        state["step"] = zeros(step) if group.get("fused") or group.get("capturable") else step
    return {name: state[name] for name in names}


def _cut(shard: Shard, slot: Slot, key: str, state: torch.Tensor) -> Iterator[Shard]:
    """The parts of `state` that belong to the elements of `shard`."""
    first = int(shard.tensor.storage_offset()) - int(slot.parameter.storage_offset())
    if slot.instance is None:
        view = state.detach().as_strided(
            shard.tensor.shape, shard.tensor.stride(), int(state.storage_offset()) + first
        )
        yield attrs.evolve(shard, key=key, tensor=view, owner=state)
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


def _by_owner(shards: Sequence[Shard]) -> dict[int, list[Shard]]:
    owned = defaultdict(list)
    for shard in shards:
        owned[shard.owner.data_ptr()].append(shard)
    return owned


def _shards_of(slot: Slot, owned: Mapping[int, list[Shard]]) -> list[Shard]:
    shards = owned.get(slot.parameter.data_ptr(), [])
    if not shards and slot.parameter.numel():
        raise ConfigError(
            f"The optimizer trains a parameter of shape {tuple(slot.parameter.shape)} that is not "
            "in the model's sharded state dict. Pass the optimizer with its own model."
        )
    return shards


def _groups_by_tensor(optimizer: torch.optim.Optimizer) -> dict[torch.Tensor, dict[str, object]]:
    return {stepped: group for group in optimizer.param_groups for stepped in group["params"]}


def _weights_by_group(
    optimizer: torch.optim.Optimizer, slots: Sequence[Slot], owned: Mapping[int, list[Shard]]
) -> Iterator[tuple[dict[str, object], dict[torch.Tensor, list[str]]]]:
    """Each parameter group, and the weights of each of its tensors, by key and layer or expert."""
    weights_of = {
        slot.stepped: [weight_name(shard) for shard in _shards_of(slot, owned)] for slot in slots
    }
    for group in optimizer.param_groups:
        yield group, {each: weights_of[each] for each in group["params"] if weights_of.get(each)}


def _load_scaler(scaler: Any, state: dict[str, Any]) -> None:
    """`state` has the scale as a float. Megatron moves it to a GPU, wherever the scaler is."""
    was_on = cpu.switch(scaler.scale.is_cpu)
    try:
        scaler.load_state_dict(state | {"scale": torch.full_like(scaler.scale, state["scale"])})
    finally:
        cpu.switch(was_on)
