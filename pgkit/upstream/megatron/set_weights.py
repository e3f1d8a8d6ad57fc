"""What lets Megatron's optimizers go on from weights that the user has set or replaced."""

import torch
from megatron.core.optimizer import DistributedOptimizer, MegatronOptimizer
from torch import Tensor

from pgkit.errors import ConfigError
from pgkit.upstream.megatron.wrappers import inner_optimizers
from pgkit.upstream.patches import Scope, editing

_ELEMENTS_AT_ONCE = 2**24


@editing("glue", Scope.STEP)
@torch.no_grad()
def adopt_set_weights(pairs: list[tuple[Tensor, Tensor]]) -> None:
    """Copies weights that the user has set into the optimizer's fp32 copies, or its step would undo
    them. Only the changed elements lose precision, and nothing is communicated."""
    for weight, master in pairs:
        beside = weight.to(master.device)
        # Halfway between two values, Transformer Engine rounds otherwise than torch.
        unset = (master - beside).abs() <= (master - master.to(weight.dtype)).abs()
        master.copy_(master.where(unset | (master.to(weight.dtype) == beside), beside))


def largest_gaps(pairs: list[tuple[Tensor, Tensor]], at_once: int | None = None) -> list[Tensor]:
    """Between each weight and its rounded master, in a few calls for many tensors."""
    batches: list[list[tuple[Tensor, Tensor]]] = []
    room = 0
    for weight, master in pairs:
        if (room := room - weight.numel()) < 0:
            batches.append([])
            room = (at_once or _ELEMENTS_AT_ONCE) - weight.numel()
        batches[-1].append((weight, master))
    gaps: list[Tensor] = []
    for batch in batches:
        weights, masters = zip(*batch, strict=True)
        rounded = torch._foreach_mul(weights, 0)
        torch._foreach_copy_(rounded, masters)
        torch._foreach_sub_(rounded, weights)
        torch._foreach_abs_(rounded)
        gaps += torch._foreach_max(rounded)
    return gaps


def return_to_buffers(inner: MegatronOptimizer) -> None:
    """After `parameter.data = ...`, the distributed optimizer would update memory that it left."""
    for buffer in inner.buffers if isinstance(inner, DistributedOptimizer) else ():
        if (flat := buffer.param_data) is None:
            continue
        for parameter in buffer.params:
            if parameter.dtype != flat.dtype or type(parameter) is not torch.nn.Parameter:
                continue
            start, end, _ = buffer.param_index_map[parameter]
            if parameter.data_ptr() != flat.data_ptr() + start * flat.itemsize:
                parameter.data = flat[start:end].view_as(parameter).copy_(parameter)


def require_unconverted(optimizer: MegatronOptimizer) -> None:
    """A parameter of another dtype cannot be put back in the distributed optimizer's buffers."""
    for inner in inner_optimizers(optimizer):
        for buffer in inner.buffers if isinstance(inner, DistributedOptimizer) else ():
            held = buffer.param_dtype
            for dtype in {p.dtype for p in buffer.params} - {held} if held != torch.uint8 else ():
                raise ConfigError(
                    f"Parameters were converted from {held} to {dtype} after DDP wrapped the "
                    "model, so the optimizer would not update them. Give the dtype in the model's "
                    "config, or convert them before wrap_model."
                )
