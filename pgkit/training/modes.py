"""Switch modules between training and evaluation for a while."""

import contextlib
from collections.abc import Iterator, Sequence

import torch

from pgkit.upstream.megatron.wrappers import unwrap


@contextlib.contextmanager
def in_mode(chunks: Sequence[torch.nn.Module], *, training: bool) -> Iterator[None]:
    """A chunk already in this mode is left alone, with any parts that the user set apart."""
    switched = [chunk for chunk in chunks if unwrap(chunk).training != training]
    before = [(module, module.training) for chunk in switched for module in chunk.modules()]
    for chunk in switched:
        chunk.train(training)
    try:
        yield
    finally:
        for module, was_training in before:
            module.training = was_training
