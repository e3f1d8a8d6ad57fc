"""What Megatron's modules derive from their weights, and must derive again from new ones."""

from megatron.core.transformer.module import MegatronModule

from pgkit.mcore.versions import MEGATRON
from pgkit.mcore.wrappers import Model, chunks_of


def refresh_caches(model: Model) -> None:
    """From 0.21, a module may cache values made from its weights until it is told to refresh."""
    if MEGATRON < (0, 21):
        return
    for module in (module for chunk in chunks_of(model) for module in chunk.modules()):
        if isinstance(module, MegatronModule):
            module.refresh_cache()
