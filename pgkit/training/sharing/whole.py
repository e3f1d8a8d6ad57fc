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
from pgkit.training.sharing.watching import Report
from pgkit.upstream.megatron.decoder import changed_by
from pgkit.upstream.torch.copies import to_device

Hook = Callable[[Any, Tensor], Tensor | None]


@attrs.frozen(eq=False)
class WholeSamples:
    """For one pass. `_cut_by` has the groups that split a row, the innermost first."""

    _sharing: Sharing
    _cut_by: list[dist.ProcessGroup]
    _report: Report

    def spread(self, hidden: Tensor) -> Tensor:
        """From this rank's part of the tree to its part of the unshared rows."""
        for group in self._cut_by:
            hidden = tensor_parallel.gather_from_sequence_parallel_region(hidden, True, group)
        origins = self._sharing.origins
        padded = torch.nn.functional.pad(hidden[:, 0], (0, 0, 0, 1))
        index = to_device(origins.flatten() % len(padded), hidden.device)
        return padded.index_select(0, index).view(*origins.shape, -1)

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
        whole = changed_by(hook, chunk, self.spread(hidden))
        folded = self._folded(whole)
        with torch.no_grad():
            is_padding = to_device(self._sharing.origins == PADDING, whole.device)
            given = whole.masked_fill(is_padding[..., None], 0)
            rounding = 64 * torch.finfo(whole.dtype).eps if whole.itemsize > 2 else 2**-7
            differs = (self.spread(folded) - given).abs().amax(-1) > rounding * given.abs().amax(-1)
        if differs.any():
            self._report(
                ConfigError(
                    f"The pre-decoder hook {name_of(hook)} gives the copies of a shared token "
                    "different values. Leave share_prefixes out. If the hook only adds noise, "
                    "give its function the attribute shares_prefixes = True."
                )
            )
        return folded


@attrs.frozen(eq=False)
class HookOnSamples:
    """A deep copy of the model shares the hook, since it would copy the owner of a method."""

    _hook: Hook

    def __deepcopy__(self, memo: object) -> "HookOnSamples":
        return self

    def __call__(self, chunk: Chunk, hidden: Tensor) -> Tensor | None:
        call = record_of(chunk).call_on_samples
        if call is None or is_trusted(self._hook):
            return self._hook(chunk, hidden)
        return call(self._hook, chunk, hidden)
