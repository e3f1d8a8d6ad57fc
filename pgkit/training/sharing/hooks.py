"""Find out whether a user's pre-decoder hook or head treats each token by itself, as a tree needs.

Most hooks only look, so they do not keep a model from sharing. One that changes the hidden states
is called once more, the first time, with the tokens in other places and among other neighbours. A
head is tried in the same way, on drawn tokens and without dropout.
"""

import contextlib
import functools
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import attrs
import torch
from torch import Tensor

from pgkit.errors import ConfigError
from pgkit.models.record import record_of
from pgkit.protocols import Chunk
from pgkit.training.modes import in_mode
from pgkit.training.sharing.watching import Report, name_of, note_seen

_TOKENS_TRIED = 16
_heads_are_sound = weakref.WeakKeyDictionary[torch.nn.Module, bool]()


@attrs.define(eq=False)
class TriedHook:
    """A deep copy of the model shares the hook, since it would copy the owner of a method."""

    _hook: Callable[[Any, Tensor], Tensor | None]
    _is_sound: bool | None = None

    def __deepcopy__(self, memo: object) -> "TriedHook":
        return self

    def __call__(self, chunk: Chunk, hidden: Tensor) -> Tensor | None:
        report = record_of(chunk).report_hook
        if report is None or getattr(self._hook, "shares_prefixes", False):
            return self._hook(chunk, hidden)
        note_seen(hidden, self._hook)
        result = (self._tried if self._is_sound is None else self._hook)(chunk, hidden)
        if self._is_sound is False:
            report(_refusal(f"pre-decoder hook {name_of(self._hook)}"))
        return result

    def _tried(self, chunk: Chunk, hidden: Tensor) -> Tensor | None:
        before, version = hidden.detach().clone(), hidden._version
        result = self._hook(chunk, hidden)
        after = hidden if result is None else result
        is_changed = after is not hidden or hidden._version != version
        if is_changed and getattr(after, "shape", None) == before.shape and len(before) > 1:
            self._is_sound = _follows_tokens(functools.partial(self._hook, chunk), before, after)
        return result


@torch.no_grad()
def _follows_tokens(call: Callable[[Tensor], Tensor | None], before: Tensor, after: Tensor) -> bool:
    moved, half = before.flip(0), len(before) // 2
    moved[:half] *= -2
    result = call(moved)
    found, expected = (moved if result is None else result)[half:], after.flip(0)[half:]
    rounding = 64 * torch.finfo(found.dtype).eps if found.itemsize > 2 else 2**-7
    return not (found - expected).abs().max() > rounding * expected.abs().max()


@torch.no_grad()
def _is_sound(head: torch.nn.Module, hidden: Tensor, *args: object, **kwargs: object) -> bool:
    def scores(tokens: Tensor) -> Tensor:
        # A head may have gathered the sequence, which then holds the same tokens for each TP rank.
        result: Tensor = head.forward(tokens.clone(), *args, **kwargs)[0][: len(tokens)]
        return result

    drawn = torch.randn(_TOKENS_TRIED, *hidden.shape[1:], generator=torch.Generator(), device="cpu")
    tokens = drawn.to(hidden)
    with in_mode([head], training=False):
        found = scores(tokens)
        return len(found) == len(tokens) and _follows_tokens(scores, tokens, found)


def _try_head(report: Report, head: torch.nn.Module, args: Any, kwargs: Any) -> None:
    if head not in _heads_are_sound:
        _heads_are_sound[head] = _is_sound(head, *args, **kwargs)
    if not _heads_are_sound[head]:
        report(_refusal(f"head {type(head).__name__}"))


def _refusal(what: str) -> ConfigError:
    return ConfigError(
        f"The {what} gives a token another value elsewhere, so sharing would change the result. "
        "Leave share_prefixes out. If it only adds noise, give it the attribute "
        "shares_prefixes = True."
    )


@contextlib.contextmanager
def trying_hooks(chunk: Chunk, report: Report | None) -> Iterator[None]:
    """With `None`, the hooks and the head are just called."""
    head = getattr(chunk, "output_layer", None)
    is_stock = type(head).__module__.startswith(("pgkit.", "megatron."))
    with contextlib.ExitStack() as undo:
        record_of(chunk).report_hook = report
        undo.callback(setattr, record_of(chunk), "report_hook", None)
        is_trusted = is_stock or getattr(head, "shares_prefixes", False)
        if report is not None and isinstance(head, torch.nn.Module) and not is_trusted:
            hook = functools.partial(_try_head, report)
            undo.enter_context(head.register_forward_pre_hook(hook, with_kwargs=True))
        yield
