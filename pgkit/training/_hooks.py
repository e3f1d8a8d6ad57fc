"""Let outside code change the decoder's input."""

import contextlib
from collections.abc import Callable
from typing import Any, Self

import torch
from megatron.core.utils import WrappedTensor
from torch import Tensor

from pgkit._core.compat.megatron.wrappers import Model, chunks_of, unwrap
from pgkit._errors import ConfigError

PreDecoderHook = Callable[[Any, Tensor], Tensor | None]


class HookHandle:
    """`remove()`, or the end of a `with` block, takes a hook off every chunk."""

    def __init__(self, removals: contextlib.ExitStack) -> None:
        self._removals = removals

    def remove(self) -> None:
        self._removals.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.remove()


def register_pre_decoder_hook(model: Model, hook: PreDecoderHook) -> HookHandle:
    """Call `hook(chunk, hidden_states)` before the decoder of each of this rank's chunks.

    On the first stage `hidden_states` are the embeddings; on later ones, what the previous stage
    sent. They are [sequence, batch, hidden], and hold only this rank's part of the sequence under
    sequence or context parallelism. The hook returns a tensor to use instead, or `None`.

    Returns:
        A handle whose `remove()` takes the hook off.
    """
    with contextlib.ExitStack() as removals:
        for chunk in map(unwrap, chunks_of(model)):
            if not isinstance(getattr(chunk, "decoder", None), torch.nn.Module):
                raise ConfigError(f"{type(chunk).__name__} has no .decoder. Pass a GPTModel.")
            _attach(chunk, hook, removals)
        return HookHandle(removals.pop_all())


def _attach(chunk: Any, hook: PreDecoderHook, removals: contextlib.ExitStack) -> None:
    received: list[Tensor] = []

    def changed(hidden: Tensor) -> Tensor:
        result = hook(chunk, hidden)
        if result is not None and getattr(result, "shape", None) != hidden.shape:
            raise ConfigError(
                f"The hook returned {getattr(result, 'shape', type(result))} for hidden states of "
                f"{hidden.shape}, which is [sequence, batch, hidden]. Keep the shape."
            )
        return hidden if result is None else result

    def before(decoder: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if not decoder.pre_process:  # it then ignores its argument
            received.append(decoder.input_tensor)
            decoder.set_input_tensor(changed(decoder.input_tensor))
            return None
        hidden = args[0] if args else kwargs["hidden_states"]
        hidden = changed(hidden.unwrap() if isinstance(hidden, WrappedTensor) else hidden)
        return ((hidden, *args[1:]), kwargs) if args else (args, kwargs | {"hidden_states": hidden})

    def after(decoder: Any, args: object, output: object) -> None:
        if received:
            decoder.set_input_tensor(received.pop())

    decoder = chunk.decoder
    removals.enter_context(decoder.register_forward_pre_hook(before, with_kwargs=True))
    removals.enter_context(decoder.register_forward_hook(after, prepend=True, always_call=True))
