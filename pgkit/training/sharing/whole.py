"""Show whole samples to a user's head or pre-decoder hook, while the layers take a tree.

Such code may depend on a token's place or neighbours, so it gets the rows that it would get
without sharing. A hook's result must then fit the tree again.
"""

from collections.abc import Callable
from typing import Any

import attrs
import torch
import torch.distributed as dist
from megatron.core import tensor_parallel
from torch import Tensor

from pgkit.errors import ConfigError
from pgkit.models.record import record_of
from pgkit.protocols import Chunk
from pgkit.training.placement import PADDING, Sharing
from pgkit.training.sharing.obstacles import is_trusted, name_of
from pgkit.training.sharing.watching import Report, mark_as_whole
from pgkit.upstream.megatron.decoder import changed_by, pre_decoder_hooks
from pgkit.upstream.torch.copies import to_device

Hook = Callable[[Any, Tensor], Tensor | None]
_TELLS_APART = (
    "The pre-decoder hook {} gives the copies of a shared token different values. Leave "
    "share_prefixes out. If the hook only adds noise, give its function the attribute "
    "shares_prefixes = True."
)
_ADDED_LATE = "The pre-decoder hook {} was added during a step that shares prefixes. Add it before."


@attrs.define(eq=False)
class WholeSamples:
    """For one pass through one chunk.

    Attributes:
        _cut_by: The groups that split a row, the innermost first.
        _calls_left: A call communicates, so all ranks make as many as the one with most hooks.
    """

    _sharing: Sharing
    _cut_by: list[dist.ProcessGroup]
    _calls_left: int
    _report: Report

    def spread(self, hidden: Tensor) -> Tensor:
        """From this rank's part of the tree to its part of the unshared rows."""
        for group in self._cut_by:
            hidden = tensor_parallel.gather_from_sequence_parallel_region(hidden, True, group)
        origins = self._sharing.origins
        padded = torch.cat([hidden[:, 0], hidden[0].detach()])  # zeros could not be normalised
        index = to_device(origins.flatten() % len(padded), hidden.device)
        mark_as_whole(whole := padded.index_select(0, index))
        return whole.view(*origins.shape, -1)

    def _folded(self, whole: Tensor) -> Tensor:
        """The inverse, which takes one copy of each token."""
        slots = self._sharing.is_computed.flatten().nonzero().flatten()
        origins = to_device(self._sharing.origins.flatten()[slots], whole.device)
        own = whole.flatten(0, 1).index_select(0, to_device(slots, whole.device))
        row = own.new_zeros(self._sharing.tree.starts[-1], own.size(1)).index_copy(0, origins, own)
        hidden = row[:, None]
        for group in reversed(self._cut_by):
            hidden = tensor_parallel.reduce_scatter_to_sequence_parallel_region(hidden, group)
        return hidden

    def call(self, hook: Hook, chunk: Chunk, hidden: Tensor) -> Tensor:
        if not self._calls_left:
            self._report(ConfigError(_ADDED_LATE.format(name_of(hook))))
            return hidden
        self._calls_left -= 1
        whole = changed_by(hook, chunk, self.spread(hidden))
        folded = self._folded(whole)
        with torch.no_grad():
            rounding = 64 * torch.finfo(whole.dtype).eps if whole.itemsize > 2 else 2**-7
            differs = (self.spread(folded) - whole).abs().amax(-1) > rounding * whole.abs().amax(-1)
        if (differs & to_device(self._sharing.origins != PADDING, whole.device)).any():
            self._report(ConfigError(_TELLS_APART.format(name_of(hook))))
        return folded

    def catch_up(self, chunk: Chunk, hidden: Tensor) -> Tensor:
        while self._calls_left:
            hidden = self.call(lambda *_: None, chunk, hidden)
        return hidden


@attrs.frozen(eq=False)
class HookOnSamples:
    """A deep copy of the model shares the hook, since it would copy the owner of a method."""

    _hook: Hook

    @property
    def needs_whole_samples(self) -> bool:
        return not is_trusted(self._hook)

    def __deepcopy__(self, memo: object) -> "HookOnSamples":
        return self

    def __call__(self, chunk: Chunk, hidden: Tensor) -> Tensor | None:
        call = record_of(chunk).call_on_samples
        if call is None or not self.needs_whole_samples:
            return self._hook(chunk, hidden)
        return call(self._hook, chunk, hidden)


def hooks_on_samples(chunk: Chunk) -> int:
    """How many of an unwrapped chunk's pre-decoder hooks need whole samples."""
    hooks = pre_decoder_hooks(chunk)
    return sum(isinstance(each, HookOnSamples) and each.needs_whole_samples for each in hooks)
