"""Put hooks and modules around a chunk's decoder, which gets its input in two ways."""

import contextlib
from collections.abc import Callable
from typing import Any

import attrs
import torch
from megatron.core.transformer.transformer_block import TransformerBlock
from megatron.core.utils import WrappedTensor
from torch import Tensor

from pgkit.errors import ConfigError
from pgkit.protocols import Chunk
from pgkit.upstream.patches import Scope, editing


def require_decoder(chunk: Chunk) -> None:
    if not isinstance(getattr(chunk, "decoder", None), torch.nn.Module):
        raise ConfigError(f"{type(chunk).__name__} has no .decoder. Pass a GPTModel.")


def changed_by(
    hook: Callable[[Chunk, Tensor], Tensor | None], chunk: Chunk, hidden: Tensor
) -> Tensor:
    result = hook(chunk, hidden)
    if result is not None and getattr(result, "shape", None) != hidden.shape:
        raise ConfigError(
            f"The hook returned {getattr(result, 'shape', type(result))} for hidden states of "
            f"{hidden.shape}, which is [sequence, batch, hidden]. Keep the shape."
        )
    return hidden if result is None else result


@attrs.define(eq=False)
class PreDecoderHook:
    """An object rather than closures, so that the hook of a copied chunk is about that copy."""

    _chunk: Chunk
    hook: Callable[[Chunk, Tensor], Tensor | None]
    _received: list[Tensor] = attrs.Factory(list)

    def attach(self, removals: contextlib.ExitStack, *, first: bool = False) -> None:
        require_decoder(self._chunk)
        decoder, keep = self._chunk.decoder, removals.enter_context
        keep(decoder.register_forward_pre_hook(self._before, with_kwargs=True, prepend=first))
        keep(decoder.register_forward_hook(self._after, prepend=True, always_call=True))

    def _changed(self, hidden: Tensor) -> Tensor:
        return changed_by(self.hook, self._chunk, hidden)

    def _before(
        self, decoder: TransformerBlock, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> object:
        if not decoder.pre_process:  # it then ignores its argument
            self._received.append(decoder.input_tensor)
            decoder.set_input_tensor(self._changed(decoder.input_tensor))
            return None
        hidden = args[0] if args else kwargs["hidden_states"]
        hidden = self._changed(hidden.unwrap() if isinstance(hidden, WrappedTensor) else hidden)
        return ((hidden, *args[1:]), kwargs) if args else (args, kwargs | {"hidden_states": hidden})

    def _after(self, decoder: TransformerBlock, args: object, output: object) -> None:
        if self._received:
            decoder.set_input_tensor(self._received.pop())


def pre_decoder_hooks(chunk: Chunk) -> list[object]:
    owners = (getattr(each, "__self__", None) for each in chunk.decoder._forward_pre_hooks.values())
    return [each.hook for each in owners if isinstance(each, PreDecoderHook)]


@editing("glue", Scope.OBJECT)
def add_around_decoder(chunk: Chunk, **modules: torch.nn.Module) -> None:
    """Registers a witness's two modules before and after the decoder, since DDP's buckets take
    modules to be registered in the order in which they run."""
    before, after = modules.items()
    children = list(chunk.named_children())
    start = [name for name, _ in children].index("decoder")
    later = children[start:]
    for name, _ in later:
        delattr(chunk, name)
    for name, child in [before, later[0], after, *later[1:]]:
        chunk.add_module(name, child)
