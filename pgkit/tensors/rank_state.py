"""What the `state_dict` of Megatron's distributed optimizer leaves out: this rank's master weights
and moments. They are taken as they are stored, so the model may be loaded before or after them."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from megatron.core.optimizer import DistributedOptimizer
from torch import Tensor

from pgkit.errors import ConfigError
from pgkit.tensors.coded import Coded, Scaled
from pgkit.tensors.kinds import kind_of
from pgkit.tensors.optimizer import first_state_apart, state_by_slot
from pgkit.tensors.optimizer_settings import plain_settings
from pgkit.upstream.megatron.layer_wise import require_own_state

KEY = "rank_state"


def rank_state(part: DistributedOptimizer, rank: int, device: torch.device) -> dict[str, object]:
    """The entry for `KEY`. Its tensors are the optimizer's own, as in torch's `state_dict`."""
    with first_state_apart(part):
        tensors = _stored(part, device)
    kind = kind_of(part.optimizer)
    steps = [[int(kind.step_count(each, g)) for each in g["params"]] for g in part.param_groups]
    return {"rank": rank, "tensors": tensors, "steps": steps}


def prepare_load(
    part: DistributedOptimizer, saved: Mapping[str, Any], rank: int, device: torch.device
) -> Callable[[], None]:
    """Refuse a `state_dict` that does not fit, or return what loads it."""
    own = saved[KEY]
    require_own_state(own["rank"], rank)
    with first_state_apart(part) as put_first_state:
        tensors = _stored(part, device)
    sizes = [len(group["params"]) for group in part.param_groups]
    if _form(own["tensors"]) != _form(tensors) or list(map(len, own["steps"])) != sizes:
        raise ConfigError(
            "The state_dict() has other tensors than this optimizer. To change the layout or the "
            "optimizer's form, save and load with pgkit.checkpoint."
        )

    @torch.no_grad()
    def load() -> None:
        put_first_state()
        for name, tensor in tensors.items():
            tensor.copy_(own["tensors"][name])
        kind, groups = kind_of(part.optimizer), saved["optimizer"]["param_groups"]
        for group, settings, steps in zip(part.param_groups, groups, own["steps"], strict=True):
            group.update(plain_settings(settings))
            counts = dict(zip(group["params"], steps, strict=True))
            kind.set_step_counts(group, max(steps, default=int(settings.get("step", 0))), counts)
        if part.grad_scaler and "grad_scaler" in saved:
            part.grad_scaler.load_state_dict(saved["grad_scaler"])
        kind.written()

    return load


def make_first_state(part: DistributedOptimizer, device: torch.device) -> None:
    """Or else Megatron's load makes it of uninitialised memory, or by a step on random numbers."""
    _stored(part, device)


def _stored(part: DistributedOptimizer, device: torch.device) -> dict[str, Tensor]:
    found = {}
    for number, (slot, tensors) in enumerate(state_by_slot(part, device)):
        for name, tensor in tensors.items():
            key = f"{number}.{slot.start}.{name}"
            coding = tensor.coding if isinstance(tensor, Coded) else None
            found[key] = (coding.stored if coding else tensor).detach()
            if isinstance(coding, Scaled):
                found[f"{key}.scale"] = coding.scale
    return found


def _form(tensors: Mapping[str, Tensor]) -> dict[str, object]:
    return {name: (tensor.shape, tensor.dtype) for name, tensor in tensors.items()}
