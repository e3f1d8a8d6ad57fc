"""Put back what passes through a model change in it, apart from gradients."""

from collections.abc import Container

import torch
from megatron.core.models.common.embeddings import RotaryEmbedding
from megatron.core.transformer.module import MegatronModule
from torch import Tensor

from pgkit.upstream.bindings import Change
from pgkit.upstream.patches import Scope, patch

# Transformer Engine's attention keeps this for qk-clip, as a plain attribute, in eval mode too.
_LARGEST_LOGITS = "current_max_attn_logits"


class SavedBuffers:
    """A copy of the chunks' buffers.

    A forward pass moves running statistics, and Megatron moves the expert bias as it finishes the
    gradients. Both come before anyone knows whether the step will be taken.
    """

    def __init__(self, chunks: list[MegatronModule], apart: Container[torch.nn.Module]) -> None:
        # Those `apart` record only steps that were taken, and a rotary embedding holds only caches.
        modules = [module for chunk in chunks for module in chunk.modules() if module not in apart]
        self._buffers = [
            (module, name, buffer, None if buffer is None else buffer.detach().clone())
            for module in modules
            if not isinstance(module, RotaryEmbedding)
            for name, buffer in module._buffers.items()
        ]
        self._largest_logits = _largest_logits(modules)

    @torch.no_grad()
    def restore(self) -> None:
        for module, name, buffer, value in self._buffers:
            now = module._buffers.get(name)
            if name in module._non_persistent_buffers_set and _shape(now) != _shape(value):
                continue  # a cache that has grown, whose length the module may keep elsewhere
            module._buffers[name] = buffer
            if value is not None:
                _refill(buffer, value)
        for module, values in self._largest_logits:
            vars(module).update(values)


@patch("glue", Scope.STEP)
def keeping_largest_logits(chunks: list[MegatronModule]) -> list[Change]:
    """Keeps a pass that trains nothing out of the largest attention logits, by which qk-clip scales
    the weights."""
    return [*_largest_logits([module for chunk in chunks for module in chunk.modules()])]


def _largest_logits(modules: list[object]) -> list[tuple[object, dict[str, object]]]:
    keepers = (module for module in modules if _LARGEST_LOGITS in vars(module))
    return [(module, {_LARGEST_LOGITS: getattr(module, _LARGEST_LOGITS)}) for module in keepers]


def _shape(tensor: Tensor | None) -> torch.Size | None:
    return None if tensor is None else tensor.shape


def _refill(buffer: Tensor, value: Tensor) -> None:
    if (buffer.shape, buffer.dtype) != (value.shape, value.dtype):
        buffer.data = value
    elif buffer.layout != torch.strided or not buffer.equal(value):  # a constant may be read-only
        buffer.copy_(value)
