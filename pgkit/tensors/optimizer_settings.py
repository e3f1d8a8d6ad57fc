"""An optimizer's step counts, group settings and loss scale, as plain values.

Gather `optimizer_settings` from all ranks, `merge_settings`, and `load_optimizer_settings` on any
layout. None communicates.
"""

from collections import defaultdict
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch

from pgkit.emulation import cpu
from pgkit.tensors.aliases import match_keys
from pgkit.tensors.kinds import kind_of
from pgkit.tensors.optimizer import by_owner, shards_of, weight_name
from pgkit.tensors.shard import Shard
from pgkit.upstream.megatron.hybrid import PLACEMENT_SETTINGS
from pgkit.upstream.megatron.optimizers import Slot, grad_scalers, slots_by_optimizer
from pgkit.upstream.torch.copies import to_host

# These follow from the layout or the machine, not from the run.
_LOCAL_SETTINGS = {"params", "param_names", "step", "is_expert_parallel"}
_LOCAL_SETTINGS |= {"foreach", "fused", "capturable", "differentiable", *PLACEMENT_SETTINGS}
_GROUP_KIND = ("wd_mult", "lr_mult", "is_decoupled_lr", "default_config")


def optimizer_settings(optimizer: object, shards: Sequence[Shard]) -> dict[str, object]:
    """This rank's view of the step counts, parameter-group settings and loss scale."""
    owned = by_owner(shards)
    groups: list[dict[str, object]] = []
    for inner, slots in slots_by_optimizer(optimizer):
        kind = kind_of(inner)
        for group, weights_of in _weights_by_group(inner, slots, owned):
            terms = {"settings": plain_settings(group), "defaults": plain_settings(inner.defaults)}
            # torch's Adam does not count a step in which a parameter had no gradient.
            by_step: dict[int, list[str]] = defaultdict(list)
            steps = (torch.as_tensor(kind.step_count(each, group)) for each in weights_of)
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
        own = {stepped: match_of.get(stepped, match) for stepped in group["params"]}
        counts = {stepped: saved["step"] for stepped, saved in own.items() if saved}
        kind_of(inner).set_step_counts(group, match["step"], counts)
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


def matched_groups(
    optimizer: object, shards: Sequence[Shard], settings: Mapping[str, Any], leave: Container[str]
) -> Iterator[tuple[torch.optim.Optimizer, dict[str, Any], dict[torch.Tensor, Any]]]:
    """Each torch optimizer's groups, with the saved group of each of their tensors, or `None`."""
    owned = by_owner(shards)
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


def _weights_by_group(
    optimizer: torch.optim.Optimizer, slots: Sequence[Slot], owned: Mapping[int, list[Shard]]
) -> Iterator[tuple[dict[str, object], dict[torch.Tensor, list[str]]]]:
    """Each parameter group, and the weights of each of its tensors, by key and layer or expert."""
    weights_of = {
        slot.stepped: [weight_name(shard) for shard in shards_of(slot, owned)] for slot in slots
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
