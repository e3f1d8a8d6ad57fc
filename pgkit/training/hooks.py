"""Let outside code change the decoder's input."""

import contextlib
from collections.abc import Callable
from typing import Any, Self

from torch import Tensor

from pgkit.protocols import Model
from pgkit.training.sharing.whole import HookOnSamples
from pgkit.upstream.megatron.decoder import PreDecoderHook
from pgkit.upstream.megatron.wrappers import chunks_of, unwrap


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


def register_pre_decoder_hook(
    model: Model, hook: Callable[[Any, Tensor], Tensor | None]
) -> HookHandle:
    """Call `hook(chunk, hidden_states)` before the decoder of each of this rank's chunks.

    On the first stage `hidden_states` are the embeddings; on later ones, what the previous stage
    sent. They are [sequence, batch, hidden], and hold only this rank's part of the sequence under
    sequence or context parallelism. The hook returns a tensor to use instead, or `None`.

    Returns:
        A handle whose `remove()` takes the hook off.
    """
    with contextlib.ExitStack() as removals:
        for chunk in map(unwrap, chunks_of(model)):
            PreDecoderHook(chunk, HookOnSamples(hook)).attach(removals)
        return HookHandle(removals.pop_all())
