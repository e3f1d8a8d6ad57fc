"""Run all of a rank's experts in one grouped product, with their parameters left as they are."""

import functools
from typing import Any

import torch
from megatron.core.distributed import DistributedDataParallel
from megatron.core.tensor_parallel import ColumnParallelLinear, RowParallelLinear
from megatron.core.transformer.mlp import MLP
from megatron.core.transformer.moe.experts import SequentialMLP
from torch import Tensor
from torch.nn import functional

from pgkit.upstream.bindings import Change
from pgkit.upstream.patches import Scope, patch
from pgkit.upstream.torch.copies import to_device

_one_by_one = SequentialMLP.forward
_ALIGNMENT = 16  # bytes, of each row that torch's kernel takes
_OLDEST_GPU = (8, 0)


def _times_weights(tokens: Tensor, weights: Tensor, ends: Tensor) -> Tensor:
    """A rank with no tokens takes this path too, or its DDP would reduce in another order."""
    return functional.grouped_mm(tokens, weights, offs=ends) if len(tokens) else tokens @ weights[0]


def _weight_gradients(grad: Tensor, tokens: Tensor, ends: Tensor) -> Tensor:
    if not len(tokens):
        return grad.new_zeros(len(ends), grad.size(1), tokens.size(1))
    gradients = functional.grouped_mm(grad.T, tokens, offs=ends)
    if not tokens.is_cpu:  # some GPUs' kernels leave that of an expert with no tokens unwritten
        is_empty = ends.diff(prepend=ends.new_zeros(1)) == 0
        gradients.masked_fill_(is_empty[:, None, None], 0)
    return gradients


class _GroupedLinear(torch.autograd.Function):
    """The weights are stacked again in backward, or every pass in flight would keep a copy."""

    @staticmethod
    def forward(ctx: Any, tokens: Tensor, ends: Tensor, in_place: bool, *weights: Tensor) -> Tensor:
        ctx.save_for_backward(tokens := tokens.contiguous(), ends, *weights)
        ctx.in_place = in_place
        return _times_weights(tokens, torch.stack(weights).mT, ends)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        tokens, ends, *weights = ctx.saved_tensors
        to_tokens = _times_weights(grad := grad.contiguous(), torch.stack(weights), ends)
        if any(ctx.needs_input_grad[3:]):
            to_weights = _weight_gradients(grad, tokens, ends)
            if not (ctx.in_place and all(map(_only_ddp_wants_gradient, weights))):
                return to_tokens, None, None, *to_weights.unbind()
            sums = [weight.main_grad for weight in weights]
            torch._foreach_add_(sums, to_weights.to(sums[0].dtype).unbind())
        return to_tokens, None, None, *(None for _ in weights)


def _only_ddp_wants_gradient(weight: Tensor) -> bool:
    watched = weight._backward_hooks or weight._post_accumulate_grad_hooks
    return weight.requires_grad and hasattr(weight, "main_grad") and not watched


def _is_plain(module: torch.nn.Module, kind: type) -> bool:
    """Whether nobody would notice that it is not called, except DDP, which gathers its weights."""
    before = module._forward_pre_hooks.values()
    return (
        type(module) is kind
        and "forward" not in vars(module)
        and not (module._forward_hooks or module._backward_hooks or module._backward_pre_hooks)
        and all(getattr(h, "__module__", "") == DistributedDataParallel.__module__ for h in before)
    )


def _can_be_grouped(experts: SequentialMLP, tokens: Tensor) -> bool:
    config, each = experts.config, experts.local_experts
    if len(each) < 2 or config.fp8 or config.fp4:
        return False
    if config.moe_apply_probs_on_input or torch.is_autocast_enabled(tokens.device.type):
        return False
    if tokens.is_cuda and torch.cuda.get_device_capability(tokens.device) < _OLDEST_GPU:
        return False
    if not all(
        _is_plain(expert, MLP)
        and _is_plain(expert.linear_fc1, ColumnParallelLinear)
        and _is_plain(expert.linear_fc2, RowParallelLinear)
        for expert in each
    ):
        return False
    weight = each[0].linear_fc2.weight
    aligned = all(size * weight.itemsize % _ALIGNMENT == 0 for size in weight.shape)
    return aligned and weight.dtype == tokens.dtype


def _forward(
    self: SequentialMLP, tokens: Tensor, counts: Tensor, probs: Tensor, *, in_place: bool
) -> object:
    if not _can_be_grouped(self, tokens):
        return _one_by_one(self, tokens, counts, probs)
    counts = to_device(counts, tokens.device)
    ends, first = counts.cumsum(0, dtype=torch.int32), self.local_experts[0]

    def grouped(name: str, scale_bias: bool) -> Change:
        linears = [getattr(expert, name) for expert in self.local_experts]

        def forward(inputs: Tensor) -> tuple[Tensor, None]:
            for linear in linears[1:]:
                for gather in linear._forward_pre_hooks.values():
                    gather(linear, (inputs,))
            weights = (linear.weight for linear in linears)
            outputs = _GroupedLinear.apply(inputs, ends, in_place, *weights)  # type: ignore[no-untyped-call]
            if linears[0].bias is None:
                return outputs, None
            biases = torch.stack([linear.bias for linear in linears])
            biases = biases.repeat_interleave(counts, dim=0, output_size=len(inputs))
            scaled = biases * probs[:, None] if scale_bias else biases
            return (outputs + scaled).to(outputs.dtype), None

        return linears[0], {"forward": forward}

    # The first expert stands for all, so that the activation between the products is Megatron's.
    with grouped_experts.apply(grouped("linear_fc1", False), grouped("linear_fc2", True)):
        return first(tokens, probs)


@patch(
    "speed",
    Scope.STEP,
    ".transformer.moe.experts:SequentialMLP.forward",
    uses=("torch.nn.functional:grouped_mm", "torch:_foreach_add_"),
)
def grouped_experts(*, in_place: bool) -> list[Change]:
    """Runs a rank's experts in one grouped product, unless the user has replaced `forward`."""
    # With `in_place`, gradients are added to DDP's buffers in one call, and not by each one's hook.
    own = functools.partialmethod(_forward, in_place=in_place)
    return [(SequentialMLP, {"forward": own})] if SequentialMLP.forward is _one_by_one else []
