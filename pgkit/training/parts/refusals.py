"""Refuse an encoder's module that could not be trained alike on every layout."""

import itertools
from collections.abc import Mapping, Sequence

import torch
from torch.nn.modules.batchnorm import _BatchNorm

from pgkit.errors import ConfigError
from pgkit.models.parts import LANGUAGE, Parts
from pgkit.protocols import Chunk
from pgkit.training.parts.together import from_each


def require_values(name: str, module: torch.nn.Module) -> None:
    for path, tensor in itertools.chain(module.named_parameters(), module.named_buffers()):
        if tensor.is_meta or torch.nn.parameter.is_lazy(tensor):
            raise ConfigError(
                f"{name}.{path} has no values yet. Load the module's weights first, or call a lazy "
                "module once."
            )
        if tensor.requires_grad and tensor.dtype == torch.float64:
            raise ConfigError(f"{name}.{path} is in float64. Call the module's float().")


def refuse_batch_statistics(name: str, module: torch.nn.Module) -> None:
    for path, inner in module.named_modules():
        if isinstance(inner, _BatchNorm) and (inner.training or not inner.track_running_stats):
            raise ConfigError(
                f"{name}.{path} normalises over a batch, so its output would depend on the "
                "layout. Call its eval(), or use GroupNorm."
            )


def refuse_shared_parameters(language: Sequence[Chunk], modules: Mapping[str, object]) -> None:
    """Each part has its own gradients and its own optimizer."""
    owners = {parameter: LANGUAGE for chunk in language for parameter in chunk.parameters()}
    for name, module in modules.items():
        for path, each in module.named_parameters() if isinstance(module, torch.nn.Module) else ():
            if (owner := owners.setdefault(each, name)) != name:
                raise ConfigError(
                    f"{name}.{path} is also a parameter of {owner!r}. Give each part its own, or "
                    "give one Encoder several Media."
                )


def require_alike(model: Parts) -> None:
    """All members call it. Replicas that differ in their tensors would wait for ever."""
    for part in (part for name, part in model.parts.items() if name != LANGUAGE):
        own = None
        for chunk in part.chunks:
            tensors = itertools.chain(chunk.named_parameters(), chunk.named_buffers())
            own = {(key, tuple(t.shape), str(t.dtype), t.requires_grad) for key, t in tensors}
        held = [each for each in from_each(model.members, own).values() if each is not None]
        if differing := set.union(*held) - set.intersection(*held):
            raise ConfigError(
                f"Ranks differ in the shape, dtype or requires_grad of {min(differing)[0]}. Build "
                "and freeze the same module on each."
            )
