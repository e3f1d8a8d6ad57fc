"""A Hugging Face model as Megatron's config."""

import functools
from collections.abc import Callable

import torch
from torch.nn import functional

_TANH_GELU = functools.partial(functional.gelu, approximate="tanh")
ACTIVATIONS: dict[str, Callable[..., torch.Tensor]] = {
    "silu": functional.silu,
    "swish": functional.silu,
    "gelu": functional.gelu,
    "gelu_pytorch_tanh": _TANH_GELU,
    "gelu_new": _TANH_GELU,
    "relu": functional.relu,
}
