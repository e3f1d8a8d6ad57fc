"""Megatron's saved parameter groups, step count and loss scale, as pgkit's settings."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch

from pgkit.tensors.optimizer_settings import optimizer_settings, plain_settings
from pgkit.tensors.shard import Shard

# Megatron saves no weights with a group, and tells its groups apart by these, in this order.
_KIND = ("optimizer", "wd_mult", "lr_mult", "is_decoupled_lr", "default_config")


def values_named(name: str, state: object) -> Iterator[Any]:
    """How deep a value lies depends on the kind of optimizer, and on whether it is chained."""
    if isinstance(state, Mapping) and name in state:
        yield state[name]
    elif isinstance(state, Mapping | list):
        for inner in state.values() if isinstance(state, Mapping) else state:
            yield from values_named(name, inner)


def saved_groups(state: object) -> list[dict[str, Any]]:
    return [group for groups in values_named("param_groups", state) for group in groups]


def settings_from(state: object, optimizer: object, shards: Sequence[Shard]) -> dict[str, object]:
    """Each of this rank's groups gets the settings of the saved group that is most like it."""
    groups = saved_groups(state)
    # torch's Adam has `common_step`. The others count by group, and not in an empty one.
    steps = list(values_named("common_step", state)) or [g.get("step") or 0 for g in groups]
    step = int(max(steps))
    kinds = [
        {k: v for k, v in plain_settings(group).items() if not isinstance(v, type | None)}
        for group in groups
    ]
    described = [{"settings": kind, "step": step, "weights": []} for kind in kinds]
    own: Any = optimizer_settings(optimizer, shards)
    for group in own["groups"]:
        likeness = [_likeness(kind, group["settings"]) for kind in kinds]
        saved: Any = described[likeness.index(max(likeness))]
        saved["weights"] += group["weights"]
    scaler: dict[str, Any] = next(values_named("grad_scaler", state), {})
    scaler = {name: v.item() if torch.is_tensor(v) else v for name, v in scaler.items()}
    return {"groups": described, "loss_scaler": scaler}


def groups_without_match(state: object, optimizer: Any) -> list[dict[str, object]]:
    """The kinds of saved groups that Megatron's `optimizer` lacks. Every rank has all kinds."""
    own = [_kind_of(group) for group in optimizer.param_groups if "wd_mult" in group]
    saved = [_kind_of(group) for group in saved_groups(state)]
    return [kind for kind in saved if own and not any(_agree(kind, each) for each in own)]


def _kind_of(group: Mapping[str, object]) -> dict[str, object]:
    return {name: group[name] for name in _KIND if name in group}


def _agree(one: Mapping[str, object], other: Mapping[str, object]) -> bool:
    return all(one[name] == other[name] for name in one.keys() & other.keys())


def _likeness(saved: Mapping[str, object], own: Mapping[str, object]) -> tuple[bool, ...]:
    same = (saved.get(name) == own.get(name) for name in (*_KIND, "max_lr", "min_lr"))
    return (*same, bool(saved.get("weight_decay")) == bool(own.get("weight_decay")))
