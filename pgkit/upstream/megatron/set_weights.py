"""Make an optimizer go on from weights that the user has set since its last step.

A step copies the optimizer's fp32 master weights over a 16-bit model. Writes through `.data` leave
no trace on a parameter, so the two are compared.
"""

import itertools

import torch
from megatron.core.optimizer import DistributedOptimizer, MegatronOptimizer
from torch import Tensor

from pgkit.errors import ConfigError
from pgkit.upstream.megatron.optimizers import opaque_setting, slots_by_optimizer
from pgkit.upstream.megatron.wrappers import inner_optimizers
from pgkit.upstream.patches import Scope, editing
from pgkit.upstream.torch.copies import Copies

_ELEMENTS_AT_ONCE = 2**24


class SetWeights:
    """Making it starts the comparison. The host waits for that only in `adopt`, if at all."""

    @torch.no_grad()
    def __init__(self, optimizer: object, *, move_parameters: bool = True) -> None:
        self._pairs: list[tuple[Tensor, Tensor]] = []
        # torch's own optimizers step the weights themselves.
        for inner in (
            () if isinstance(optimizer, torch.optim.Optimizer) else inner_optimizers(optimizer)
        ):
            if move_parameters:  # otherwise either side may be offloaded
                _return_to_buffers(inner)
            for _, slots in () if opaque_setting(inner) else slots_by_optimizer(inner):
                self._pairs += [
                    (_own_part(slot.parameter, slot.start, slot.stepped), slot.stepped)
                    for slot in slots
                    if slot.is_master and slot.stepped.numel()
                ]
        self._copies = Copies()
        # There is more than one device if only some chunks are offloaded.
        runs = itertools.groupby(_largest_gaps(self._pairs), lambda gap: gap.device)
        self._gaps = [self._copies.to_host(torch.stack(list(run))) for _, run in runs]

    def adopt(self) -> None:
        """A second call does nothing."""
        self._copies.wait()
        gaps = [gap for run in self._gaps for gap in run.tolist()]
        adopt_set_weights([pair for pair, gap in zip(self._pairs, gaps, strict=True) if gap != 0])
        self._pairs, self._gaps = [], []


@editing("glue", Scope.STEP)
@torch.no_grad()
def adopt_set_weights(pairs: list[tuple[Tensor, Tensor]]) -> None:
    """Copies weights that the user has set into the optimizer's fp32 copies, or its step would undo
    them. Only the changed elements lose precision, and nothing is communicated."""
    for weight, master in pairs:
        beside = weight.to(master.device)
        master.copy_(master.where(master.to(weight.dtype) == beside, beside))


def _own_part(parameter: Tensor, start: int, master: Tensor) -> Tensor:
    if master.numel() == parameter.numel():
        return parameter.view_as(master)
    return parameter.view(-1)[start : start + master.numel()]


def _largest_gaps(pairs: list[tuple[Tensor, Tensor]]) -> list[Tensor]:
    """Between each weight and its rounded master, in a few calls for many tensors."""
    batches: list[list[tuple[Tensor, Tensor]]] = []
    room = 0
    for weight, master in pairs:
        if (room := room - weight.numel()) < 0:
            batches.append([])
            room = _ELEMENTS_AT_ONCE - weight.numel()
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


def _return_to_buffers(inner: MegatronOptimizer) -> None:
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
