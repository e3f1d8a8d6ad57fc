"""Which parameters a DDP wrapper and an optimizer serve. Megatron never compares the two."""

from collections.abc import Iterator
from typing import Any

from megatron.core.distributed import DistributedDataParallel
from megatron.core.optimizer import DistributedOptimizer, MegatronOptimizer
from torch import Tensor

from pgkit.upstream.megatron.layer_wise import (
    is_laid_out_by_layer,
    layer_wise_parts,
    scatters_gradients,
)
from pgkit.upstream.megatron.optimizers import parameters_by_master
from pgkit.upstream.megatron.wrappers import flat_buffers, inner_optimizers


def is_megatron_optimizer(optimizer: object) -> bool:
    """By its methods, so that a wrapper of the user's passes."""
    methods = ("step", "step_with_ready_grads", "scale_loss")
    return not isinstance(optimizer, type) and all(hasattr(optimizer, name) for name in methods)


def reduced_parameters(chunk: DistributedDataParallel) -> set[Tensor]:
    """Those whose gradients this DDP collects: the ones that were trainable when it was made."""
    return set(chunk.params_with_grad)


def was_wrapped_again(chunk: DistributedDataParallel) -> bool:
    """Whether a later DDP has pointed the parameters' gradients at buffers of its own."""
    for buffer in flat_buffers(chunk):
        first = buffer.params[0]
        grad = getattr(first, "main_grad_copy_in_grad_buffer", first.main_grad)
        if grad.untyped_storage().data_ptr() != buffer.grad_data.untyped_storage().data_ptr():
            return True
    return False


def optimized_parameters(optimizer: MegatronOptimizer) -> set[Tensor]:
    """The model parameters that it updates, on this rank or on a data-parallel peer."""
    held: set[Tensor] = set()
    for inner in inner_optimizers(optimizer):
        if isinstance(inner, DistributedOptimizer):
            held.update(parameter for buffer in inner.buffers for parameter in buffer.params)
        else:
            held.update(parameter for parameter, _, _ in _updates(inner))
    return held


def deals_out_parameters(optimizer: MegatronOptimizer) -> bool:
    """Whether each data-parallel rank's optimizer knows of only some of the parameters."""
    return bool(layer_wise_parts(optimizer))


def reads_buffers_of(optimizer: MegatronOptimizer, chunks: list[DistributedDataParallel]) -> bool:
    """A distributed optimizer is bound to one DDP's buffers. Any other needs whole gradients."""
    buffers = {id(buffer) for chunk in chunks for buffer in flat_buffers(chunk)}
    scattered = [
        buffer
        for chunk in filter(scatters_gradients, chunks)
        for buffer in flat_buffers(chunk)
        if buffer.data_parallel_world_size > 1
    ]
    whole = not scattered or (
        deals_out_parameters(optimizer) and any(map(is_laid_out_by_layer, scattered))
    )
    return all(
        buffers.issuperset(map(id, inner.buffers))
        if isinstance(inner, DistributedOptimizer)
        else whole
        for inner in inner_optimizers(optimizer)
    )


def frozen_yet_moving(optimizer: MegatronOptimizer) -> Iterator[Tensor]:
    """Parameters frozen after the optimizer was made, which decay or momentum would still move.

    Megatron hands torch a gradient of zeros for them, not `None`.
    """
    for inner in inner_optimizers(optimizer):
        for parameter, stepped, group in _updates(inner):
            if not parameter.requires_grad and group["lr"]:
                state = inner.optimizer.state.get(stepped, {})
                momenta = (state.get(key) for key in ("exp_avg", "momentum_buffer"))
                moving = any(momentum is not None and momentum.any() for momentum in momenta)
                if moving or (group.get("weight_decay") and parameter.any()):
                    yield parameter


def _updates(inner: MegatronOptimizer) -> Iterator[tuple[Tensor, Tensor, dict[str, Any]]]:
    """Each model parameter, the tensor that torch steps for it, and that one's group."""
    groups = inner.optimizer.param_groups
    if isinstance(inner, DistributedOptimizer):
        for parameter, (number, place) in inner.model_param_group_index_map.items():
            yield parameter, groups[number]["params"][place], groups[number]
        return
    parameter_of = parameters_by_master(inner)
    for group in groups:
        for stepped in group["params"]:
            yield parameter_of.get(stepped, stepped), stepped, group
