"""Find out whether a user's hook treats each token by itself, as a row that is a tree needs.

Most hooks only look, so they do not keep a model from sharing. One that changes the hidden states
is called once more, the first time, with the tokens in other places and among other neighbours.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import attrs
import torch
from torch import Tensor

from pgkit.errors import ConfigError
from pgkit.models.record import record_of
from pgkit.protocols import Chunk


@attrs.define(eq=False)
class TriedHook:
    """A deep copy of the model shares the hook, since it would copy the owner of a method."""

    _hook: Callable[[Any, Tensor], Tensor | None]
    _is_sound: bool | None = None

    def __deepcopy__(self, memo: object) -> "TriedHook":
        return self

    def __call__(self, chunk: Chunk, hidden: Tensor) -> Tensor | None:
        faults = record_of(chunk).hook_faults
        if faults is None or getattr(self._hook, "shares_prefixes", False):
            return self._hook(chunk, hidden)
        result = (self._tried if self._is_sound is None else self._hook)(chunk, hidden)
        if self._is_sound is False:
            name = getattr(self._hook, "__qualname__", self._hook)
            faults.append(
                ConfigError(
                    f"The pre-decoder hook {name} gives a token another value elsewhere, so "
                    "sharing would change the result. Leave share_prefixes out. If the hook only "
                    "adds noise, give it the attribute shares_prefixes = True."
                )
            )
        return result

    def _tried(self, chunk: Chunk, hidden: Tensor) -> Tensor | None:
        before, version = hidden.detach().clone(), hidden._version
        result = self._hook(chunk, hidden)
        after = hidden if result is None else result
        is_changed = after is not hidden or hidden._version != version
        if is_changed and getattr(after, "shape", None) == before.shape and len(before) > 1:
            self._is_sound = self._follows_tokens(chunk, before, after)
        return result

    @torch.no_grad()
    def _follows_tokens(self, chunk: Chunk, before: Tensor, after: Tensor) -> bool:
        moved, half = before.flip(0), len(before) // 2
        moved[:half] *= -2
        result = self._hook(chunk, moved)
        found, expected = (moved if result is None else result)[half:], after.flip(0)[half:]
        rounding = 64 * torch.finfo(found.dtype).eps if found.itemsize > 2 else 2**-7
        return not (found - expected).abs().max() > rounding * expected.abs().max()


@contextlib.contextmanager
def trying_hooks(chunk: Chunk, faults: list[Exception] | None) -> Iterator[None]:
    """With `None`, the hooks are just called."""
    record_of(chunk).hook_faults = faults
    try:
        yield
    finally:
        record_of(chunk).hook_faults = None
