"""Copies of some rows that backward makes again, so that they need not be kept."""

import contextlib
from collections.abc import Iterator

import torch
from torch import Tensor


@contextlib.contextmanager
def gathered(rows: Tensor, *sources: Tensor) -> Iterator[list[Tensor]]:
    """Each `source[rows]`. Whatever saves one of them in the block saves its source instead."""
    copies = [source.index_select(0, rows) for source in sources]
    source_of = {id(copy): source.detach() for copy, source in zip(copies, sources, strict=True)}

    def save(tensor: Tensor) -> tuple[Tensor, bool]:
        return source_of.get(id(tensor), tensor).detach(), id(tensor) in source_of

    def restore(saved: tuple[Tensor, bool]) -> Tensor:
        tensor, is_source = saved
        return tensor.index_select(0, rows) if is_source else tensor

    with torch.autograd.graph.saved_tensors_hooks(save, restore):
        yield copies
