"""What Megatron's modules derive from their weights, and must derive again from new ones."""

import weakref

import torch
from megatron.core.transformer.module import MegatronModule

from pgkit._core.compat.megatron.optimizers import _flat_starts
from pgkit._core.compat.megatron.wrappers import Model, chunks_of, unwrap
from pgkit._errors import ConfigError

_stepped_on_host: "weakref.WeakSet[torch.nn.Module]" = weakref.WeakSet()


def note_cpu_offload(model: Model) -> None:
    """Megatron's offloading optimizer steps copies of the weights, and leaves no sign on them."""
    _stepped_on_host.update(map(unwrap, chunks_of(model)))


def require_reachable_masters(model: Model) -> None:
    """Refuse a model whose optimizer has copies of its weights that `master_slots` cannot find."""
    for chunk in chunks_of(model):
        if unwrap(chunk) in _stepped_on_host:
            setting = "optimizer_cpu_offload"
        elif _lacks_own_masters(chunk):
            setting = "use_precision_aware_optimizer"
        else:
            continue
        raise ConfigError(
            f"The model's optimizer has {setting}=True, so it keeps weights of its own, and its "
            "next step would undo the change. Turn that off, or use a model with no optimizer."
        )


def _lacks_own_masters(chunk: torch.nn.Module) -> bool:
    """`main_param` is also `None` on a parameter that only other replicas update."""
    without = {p for p in chunk.parameters() if getattr(p, "main_param", p) is None}
    return bool(without) and not without.isdisjoint(_flat_starts(chunk))


def refresh_caches(model: Model) -> None:
    """From 0.20, a module may cache values made from its weights until it is told to refresh."""
    if not hasattr(MegatronModule, "refresh_cache"):
        return
    for module in (module for chunk in chunks_of(model) for module in chunk.modules()):
        if isinstance(module, MegatronModule):
            module.refresh_cache()
