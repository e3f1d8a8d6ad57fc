"""An MLP's SwiGLU that keeps only its input for the backward pass.

Megatron's plain one keeps twice as much. Its fused one needs a compiler, and rounds differently.
"""

from typing import Any

import torch
from megatron.core.transformer.mlp import MLP
from torch import Tensor
from torch.nn.functional import silu

from pgkit.upstream.patches import Scope, wrapping

_stock_forward = MLP.forward
_OTHER_ACTIVATIONS = (
    "use_te_activation_func",
    "bias_activation_fusion",
    "glu_linear_offset",
    "activation_func_clamp_value",
    "activation_func_tanh_clamp_scale",
)


class _SwiGLU(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, both: Tensor) -> Tensor:
        ctx.save_for_backward(both)
        gate, up = both.chunk(2, -1)
        return silu(gate).mul_(up)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        (both,) = ctx.saved_tensors
        to_both = torch.empty_like(both)
        (gate, up), (to_gate, to_up) = both.chunk(2, -1), to_both.chunk(2, -1)
        to_gate.copy_(torch.ops.aten.silu_backward(grad * up, gate))
        to_up.copy_(silu(gate).mul_(grad))
        return to_both


def _forward(
    self: MLP, hidden_states: Tensor, per_token_scale: Tensor | None = None, **more: object
) -> object:
    config = self.config
    plain = config.gated_linear_unit and config.activation_func is silu
    changed = any(getattr(config, name, None) for name in _OTHER_ACTIVATIONS)
    if not plain or changed or per_token_scale is not None:
        return _stock_forward(self, hidden_states, per_token_scale, **more)
    both, bias = self.linear_fc1(hidden_states)
    return self.linear_fc2(_SwiGLU.apply(both if bias is None else both + bias))  # type: ignore[no-untyped-call]


@wrapping("speed", Scope.STEP, ".transformer.mlp:MLP.forward")
def lean_swiglu(stock: Any) -> object:
    """Gives a dense MLP a SwiGLU that keeps only its input, unless the user has replaced it."""
    return _forward if stock is _stock_forward else stock
