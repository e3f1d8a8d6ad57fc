"""Matrix products, and the ways in which a weight's gradient reaches Megatron's buffers."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from pgkit.emulation.engine.base import WeightGradStore, placed, refuse, widened


def get_dummy_wgrad(
    shape: Sequence[int], dtype: torch.dtype, zero: bool = False, zero_tensor: bool = False
) -> Tensor:
    """What autograd is given for a gradient that went into `main_grad`, so that hooks still run."""
    return torch.zeros(tuple(shape), dtype=dtype, device=placed())


class WeightProducts(torch.autograd.Function):
    """Each run of `rows` of the input, times the transpose of its own weight.

    With `fused`, a weight's gradient is added to its `main_grad`. That of a `first` microbatch
    replaces what was there.
    """

    @staticmethod
    def forward(
        ctx: Any,
        inp: Tensor,
        rows: list[int],
        store: WeightGradStore,
        fused: bool,
        first: bool | None,
        *weights: Tensor,
    ) -> Tensor:
        ctx.rows, ctx.store, ctx.fused, ctx.first = rows, store, fused, first
        ctx.parameters = weights  # hooks on saved tensors may return others, with no `main_grad`
        ctx.save_for_backward(inp, *weights)
        return _by_runs(inp, rows, [weight.T for weight in weights])

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        inp, *weights = ctx.saved_tensors
        of_input = _by_runs(grad, ctx.rows, weights) if ctx.needs_input_grad[0] else None
        runs = list(zip(ctx.parameters, _runs(inp, ctx.rows), _runs(grad, ctx.rows), strict=True))
        fused, first = ctx.fused, ctx.first

        def later() -> None:
            for weight, *run in runs:
                if (own := _gradient(weight, *run, fused=fused, first=first)) is not None:
                    weight.grad = own

        of_weights: list[Tensor | None] = [None] * len(runs)
        if not ctx.store.delay_wgrad_compute():
            of_weights = [_gradient(*run, fused=fused, first=first) for run in runs]
        else:
            ctx.store.waiting.append(later)
        for index, weight in enumerate(ctx.parameters):
            if fused and weight.requires_grad and hasattr(weight, "grad_added_to_main_grad"):
                weight.grad_added_to_main_grad = True
                of_weights[index] = torch.zeros_like(weight)  # so that DDP's hook runs
        return of_input, None, None, None, None, *of_weights


def _runs(tensor: Tensor, rows: list[int]) -> Sequence[Tensor]:
    return torch.split(tensor.reshape(-1, tensor.size(-1)), rows)


def _by_runs(tensor: Tensor, rows: list[int], matrices: Sequence[Tensor]) -> Tensor:
    result = tensor.new_empty(*tensor.shape[:-1], matrices[0].size(1))
    for run, matrix, out in zip(_runs(tensor, rows), matrices, _runs(result, rows), strict=True):
        torch.mm(run, matrix.to(run.dtype), out=out)
    return result


def _gradient(
    weight: Any, inp: Tensor, grad: Tensor, *, fused: bool, first: bool | None
) -> Tensor | None:
    if not weight.requires_grad:
        return None
    if not fused:
        return (grad.T @ inp).to(weight.dtype)
    main = weight.get_main_grad() if hasattr(weight, "__fsdp_param__") else weight.main_grad
    if first or getattr(weight, "overwrite_main_grad", False):
        main.zero_()
    main.addmm_(grad.T.to(main.dtype), inp.to(main.dtype))
    return None


def general_gemm(
    A: Tensor,
    B: Tensor,
    out_dtype: torch.dtype | None = None,
    quantization_params: object = None,
    gelu: bool = False,
    gelu_in: Tensor | None = None,
    alpha: float = 1.0,
    beta: float | None = None,
    accumulate: bool = False,
    layout: str = "TN",
    out: Tensor | None = None,
    bias: Tensor | None = None,
    use_split_accumulator: bool = False,
    grad: bool = False,
    ub: object = None,
    ub_type: object = None,
    extra_output: Tensor | None = None,
    bulk_overlap: bool = False,
) -> tuple[Tensor, Tensor | None, None, None]:
    """`B @ A`, where `layout` says which are transposed. With `grad`, also a bias's gradient."""
    refuse("general_gemm", quantization_params=quantization_params, gelu=gelu, gelu_in=gelu_in)
    refuse("general_gemm", ub=ub, extra_output=extra_output, bulk_overlap=bulk_overlap)
    if layout not in ("TN", "NN", "NT"):
        raise ValueError(f"layout={layout!r} is none of 'TN', 'NN' and 'NT'.")
    if A.dtype != B.dtype:
        raise TypeError(f"Transformer Engine cannot multiply {A.dtype} by {B.dtype}.")
    with torch.no_grad(), torch.autocast(A.device.type, enabled=False):
        left, right = widened(B), widened(A).flatten(0, -2)
        result = alpha * torch.matmul(
            left.flatten(0, -2).T if layout[1] == "T" else left,
            right.T if layout[0] == "T" else right,
        )
        of_bias = None
        if bias is not None and grad:
            of_bias = left.flatten(0, -2).sum(0).to(bias.dtype)
        elif bias is not None:
            result += bias
        if out is None:
            return result.to(out_dtype or A.dtype), of_bias, None, None
        if accumulate:
            result += (1.0 if beta is None else beta) * out
        return out.copy_(result), of_bias, None, None
