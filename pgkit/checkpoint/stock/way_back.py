"""What a save adds so that stock Megatron can resume from it. No tensor is written twice.

Megatron's plain optimizer reads pgkit's keys as they are. Its distributed one reads them as
`fully_reshardable`, in which master weights have another name, so the index lists them under both.
"""

import copy
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from megatron.core.optimizer import MegatronOptimizer
from megatron.core.optimizer_param_scheduler import OptimizerParamScheduler
from torch.distributed.checkpoint import Metadata
from torch.distributed.checkpoint.metadata import MetadataIndex
from torch.distributed.checkpoint.storage import WriteResult

from pgkit.checkpoint.stock.schedule import SCHEDULE_KEYS, in_samples
from pgkit.checkpoint.storage.keys import ALIAS_PREFIX
from pgkit.checkpoint.vocabulary import weight_key
from pgkit.tensors.optimizer import MASTER_PREFIX, PREFIX
from pgkit.tensors.optimizer_settings import plain_settings

_FORMAT = "fully_reshardable"

Link = dict[str, Any]  # one of a chain's optimizers, as plain data


def chain_links(optimizer: object) -> list[Link]:
    """This rank's view of Megatron's `optimizer`. A link with nothing to train here is empty."""
    if not isinstance(optimizer, MegatronOptimizer):
        return []
    if not hasattr(optimizer, "chained_optimizers"):
        return [_link(optimizer)]
    # Layer-wise Muon is a chain inside the chain, and goes back as the plain one.
    return [link for part in optimizer.chained_optimizers for link in chain_links(part)]


def schedule_for_megatron(scheduler: object, global_batch_size: int) -> dict[str, object]:
    if not isinstance(scheduler, OptimizerParamScheduler):
        return {}
    state = OptimizerParamScheduler.state_dict(scheduler)  # without what a subclass adds
    return dict.fromkeys(SCHEDULE_KEYS, in_samples(state, global_batch_size))


def add_optimizer(common: dict[str, Any], members: Sequence[list[Link]], settings: Any) -> None:
    """Put into the `common` state all that Megatron's optimizers keep apart from their tensors."""
    step = max((group["step"] for group in settings["groups"]), default=0)
    min_lr = common.get(SCHEDULE_KEYS[0], {}).get("min_lr", 0.0)
    states = [
        _state_of(max(views, key=len), step, min_lr, settings["loss_scaler"])
        for views in zip(*members, strict=False)
    ]
    common["optimizer"] = states[0] if len(states) == 1 else dict(enumerate(states))
    common["content_metadata"] = {
        "singleton_local_shards": False,
        **common["content_metadata"],
        "chained_optim_avoid_prefix": True,
        "distrib_optim_sharding_type": _FORMAT,
    }


def alias_masters(index: Metadata, results: Iterable[WriteResult]) -> list[WriteResult]:
    """Add each trained weight's master to `index` again. An fp32 weight is its own master."""
    stored = index.state_dict_metadata
    trained = {weight_key(key) for key in stored if key.startswith(PREFIX)} & stored.keys()
    aliases = {
        MASTER_PREFIX + key if MASTER_PREFIX + key in stored else key: ALIAS_PREFIX + key
        for key in sorted(trained)
    }
    stored.update({alias: stored[key] for key, alias in aliases.items()})
    return [
        WriteResult(MetadataIndex(alias, each.index.offset), each.size_in_bytes, each.storage_data)
        for each in results
        if (alias := aliases.get(each.index.fqn))
    ]


def _link(link: Any) -> Link:
    if (inner := link.optimizer) is None:
        return {}
    groups = [
        plain_settings(group) | {"is_expert_parallel": group.get("is_expert_parallel", False)}
        for group in inner.param_groups
    ]
    return {"groups": copy.deepcopy(groups), "is_torchs": isinstance(inner, torch.optim.Adam)}


def _state_of(link: Link, step: int, min_lr: float, scaler: dict[str, Any]) -> dict[str, object]:
    """Each kind of Megatron's optimizers finds its own keys here, and passes over the others."""

    def of_torch_optimizer() -> dict[str, object]:
        # A loaded group replaces the optimizer's own, so it needs what Transformer Engine's has.
        added = {"min_lr": min_lr, "bias_correction": True}
        groups = [added | group | {"step": step} for group in link.get("groups", ())]
        counts = {"common_step": torch.tensor(float(step), device="cpu")}
        return {"param_groups": groups, "state": counts if link.get("is_torchs") else {}}

    state = of_torch_optimizer() | {"optimizer": of_torch_optimizer()}
    if scaler:
        state["grad_scaler"] = scaler | {"scale": torch.tensor([scaler["scale"]], device="cpu")}
    # Under --no-save-optim the script reads no tensors into `param_state`. If the key were absent
    # too, it would train on with uninitialised moments. With the key empty, it stops.
    return state | {"param_state_sharding_type": _FORMAT, "param_state": {}}
