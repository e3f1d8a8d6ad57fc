"""`LayerNorm` and `RMSNorm`."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import layer_norm, rms_norm
from torch.nn.init import ones_, zeros_

from pgkit.emulation.engine.base import Device, EngineModule, autocast_dtype, placed, widened


def normalized(
    inp: Tensor, weight: Tensor, bias: Tensor | None, eps: float, zero_centered: bool
) -> Tensor:
    """Without a bias, it is the RMS norm."""
    scale = widened(weight) + 1 if zero_centered else widened(weight)
    if bias is None:
        return rms_norm(widened(inp), list(weight.shape), scale, eps).to(inp.dtype)
    return layer_norm(widened(inp), weight.shape, scale, widened(bias), eps).to(inp.dtype)


class _Norm(EngineModule):
    weight: Tensor
    bias: Tensor
    _has_bias: bool

    def __init__(
        self,
        normalized_shape: Iterable[int] | int | None = None,
        eps: float = 1e-5,
        sequence_parallel: bool | None = None,
        params_dtype: torch.dtype | None = None,
        zero_centered_gamma: bool = False,
        hidden_size: int | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__()
        shape = hidden_size if normalized_shape is None else normalized_shape
        if shape is None or None not in (normalized_shape, hidden_size):
            raise TypeError("Give either normalized_shape or hidden_size.")
        self.eps, self.zero_centered_gamma = eps, zero_centered_gamma
        self.sequence_parallel = sequence_parallel
        if params_dtype is not None:
            kwargs = dict(**kwargs, dtype=params_dtype)
        self._build(tuple(shape) if isinstance(shape, Iterable) else (shape,), **kwargs)

    def _build(
        self,
        shape: tuple[int, ...],
        device: Device | None = None,
        dtype: torch.dtype | None = None,
        sm_margin: object = 0,
    ) -> None:
        options = {"device": placed(device), "dtype": dtype}
        self._add_parameter(
            "weight", shape, zeros_ if self.zero_centered_gamma else ones_, **options
        )
        if self._has_bias:
            self._add_parameter("bias", shape, zeros_, **options)
        self.reset_parameters(defer_init=self.weight.is_meta)

    def reset_parameters(self, defer_init: bool | None = None) -> None:
        if defer_init:
            return
        self._initialize()
        if self.sequence_parallel is not None:
            for parameter in self.parameters(recurse=False):
                vars(parameter).update(sequence_parallel=self.sequence_parallel)

    def forward(self, input: Tensor, *extra_inputs: Tensor, **kwargs: object) -> Tensor:
        """The result has the weight's dtype, whatever the input's."""
        if extra_inputs or kwargs:
            raise TypeError(f"{type(self).__name__} takes one tensor, and nothing else.")
        dtype = autocast_dtype(input) or self.weight.dtype
        bias = self.bias.to(dtype) if self._has_bias else None
        weight = self.weight.to(dtype)
        return normalized(input.to(dtype), weight, bias, self.eps, self.zero_centered_gamma)


class LayerNorm(_Norm):
    _has_bias = True


class RMSNorm(_Norm):
    _has_bias = False
