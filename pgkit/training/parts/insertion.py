"""Put an encoder's rows at their placeholders, in this rank's part of the language model."""

import contextlib
import functools
from collections.abc import Iterator, Sequence
from typing import Any

import attrs
import torch
from torch import Tensor

from pgkit.collections import ProcessGroupCollection
from pgkit.errors import ConfigError
from pgkit.protocols import Chunk
from pgkit.training.placement import Placement
from pgkit.upstream.megatron.decoder import PreDecoderHook
from pgkit.upstream.megatron.wrappers import unwrap
from pgkit.upstream.torch.copies import to_device


@attrs.frozen(eq=False)
class _Slots:
    """One pass's placeholders on this rank, in the order of their rows.

    Attributes:
        shape: The [sequence, batch] of the hidden states.
        places: [2, placeholders]: where in those they are.
        rows: Their numbers among the replica's rows.
    """

    shape: torch.Size
    places: Tensor
    rows: Tensor


class Insertion:
    """Output 0 replaces the decoder's input, and each further one is added after its layer.

    The rows are leaves, one for each pass and output, so that their gradients wait in them until
    the pipeline's schedule has ended.

    Attributes:
        sites: For each output that this rank takes, the chunk or the layer that does.
        current: The pass under way. Recomputation needs it in backward too.
    """

    def __init__(
        self, chunks: Sequence[Chunk], groups: ProcessGroupCollection, after_layers: Sequence[int]
    ) -> None:
        inner = [unwrap(chunk) for chunk in chunks]
        self._groups, self._is_split = groups, inner[0].config.sequence_parallel
        layers = {each.layer_number - 1: each for chunk in inner for each in chunk.decoder.layers}
        self.sites: dict[int, Any] = {0: inner[0]} if inner[0].decoder.pre_process else {}
        self.sites |= {n: layers[at] for n, at in enumerate(after_layers, 1) if at in layers}
        self.current = 0
        self._slots: list[_Slots] = []
        self._leaves: dict[int, list[Tensor]] = {}
        self._visited: set[tuple[int, int]] = set()

    @property
    def returns(self) -> bool:
        """Without sequence parallelism, all TP ranks have the same rows and the same gradients."""
        return self._is_split or self._groups.tp.rank() == 0

    @property
    def rows(self) -> Tensor:
        """The numbers of those that this rank needs, of all passes."""
        rows = [slots.rows for slots in self._slots] if self.sites else []
        return torch.cat([torch.zeros(0, dtype=torch.long), *rows])

    def add_pass(self, rows: Tensor | None, placement: Placement) -> None:
        """`rows` has each token's, or -1. A filler has none."""
        own = (placement.index if rows is None else placement.pick(rows, -1)).T
        if self._is_split:
            own = own.chunk(self._groups.tp.size())[self._groups.tp.rank()]
        numbers, order = own[own >= 0].sort()
        places = to_device((own >= 0).nonzero()[order].T.contiguous(), self._groups.device)
        self._slots.append(_Slots(own.shape, places, numbers))

    def fill(self, output: int, values: Tensor, *, trains: bool) -> None:
        """`values` has one entry for each of `rows`."""
        pieces = values.split([len(slots.rows) for slots in self._slots])
        self._leaves[output] = [piece.detach().requires_grad_(trains) for piece in pieces]

    def take_gradient(self, output: int) -> Tensor:
        leaves = self._leaves.pop(output)
        return torch.cat([torch.zeros_like(x) if x.grad is None else x.grad for x in leaves])

    @contextlib.contextmanager
    def attached(self) -> Iterator[None]:
        with contextlib.ExitStack() as removals:
            for output, site in self.sites.items():
                if output:
                    hook = functools.partial(self._after_layer, output)
                    removals.enter_context(site.register_forward_hook(hook))
                else:
                    before = PreDecoderHook(site, lambda _, hidden: self._insert(0, hidden))
                    before.attach(removals, first=True)
            yield
        if len(self._visited) < len(self.sites) * len(self._slots):
            raise ConfigError(
                "The language model ran without calling the hooks of its decoder or a layer, as "
                "under a CUDA graph, so it missed an encoder's rows. Turn that off."
            )

    def _after_layer(self, output: int, _layer: object, _inputs: object, result: Any) -> object:
        if isinstance(result, tuple):
            return self._insert(output, result[0]), *result[1:]
        return self._insert(output, result)

    def _insert(self, output: int, hidden: Tensor) -> Tensor:
        slots, values = self._slots[self.current], self._leaves[output][self.current]
        self._visited.add((output, self.current))
        # Even no rows give a frozen language model something to run backward for.
        if not len(values) and (hidden.requires_grad or not values.requires_grad):
            return hidden
        if hidden.shape != (*slots.shape, values.size(1)):
            raise ConfigError(
                f"The hidden states have shape {list(hidden.shape)}, and an encoder's rows were "
                f"placed for {[*slots.shape, values.size(1)]}. Use a model that keeps that shape."
            )
        return hidden.index_put(tuple(slots.places), values.to(hidden.dtype), accumulate=output > 0)
