"""vLLM's torch kernels for adapters, where they differ from its Triton ones."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor
from vllm.lora.punica_wrapper.punica_cpu import PunicaWrapperCPU

_add_expand = PunicaWrapperCPU.add_expand


def add_expand(
    self: PunicaWrapperCPU, y: Tensor, x: Any, b_parts: Sequence[Tensor], *args: Any, **kwargs: Any
) -> None:
    """Under TP, `x` has a copy from each rank side by side, and Triton reads only the first."""
    first = [each[..., : b.shape[-1]] for each, b in zip(x, b_parts, strict=True)]
    _add_expand(self, y, first, b_parts, *args, **kwargs)
