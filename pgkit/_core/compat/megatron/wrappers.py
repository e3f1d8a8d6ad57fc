"""Megatron's model wrappers, `Float16Module` and DDP, and what is private in them."""

import inspect
import weakref
from collections.abc import Sequence
from typing import Any

import torch
from megatron.core.distributed import DistributedDataParallel
from megatron.core.utils import unwrap_model

from pgkit._errors import ConfigError

Model = torch.nn.Module | Sequence[torch.nn.Module]

# For an unwrapped chunk, which of its `.params` and `.grads` are on the host. Marked here so that
# every room can ask.
offloaded: "weakref.WeakKeyDictionary[torch.nn.Module, Any]" = weakref.WeakKeyDictionary()


def _as_list(model: object) -> list[Any]:
    return list(model) if isinstance(model, list | tuple | torch.nn.ModuleList) else [model]


def is_model(model: object) -> bool:
    chunks = _as_list(model)
    return bool(chunks) and all(isinstance(chunk, torch.nn.Module) for chunk in chunks)


def chunks_of(model: Model) -> list[Any]:
    """A model as a list of chunks, one per virtual stage."""
    chunks = _as_list(model)
    if not is_model(chunks):
        kinds = ", ".join(type(chunk).__name__ for chunk in chunks) or "nothing"
        raise ConfigError(f"The model holds {kinds}. Pass a module, or a list of model chunks.")
    return chunks


def unwrap(chunk: torch.nn.Module) -> Any:
    return unwrap_model(chunk)


def is_ddp(chunk: torch.nn.Module) -> bool:
    return isinstance(chunk, DistributedDataParallel)


def is_offloaded(chunk: torch.nn.Module, part: str = "params") -> bool:
    return getattr(offloaded.get(unwrap(chunk)), part, None) is not None


def require_on_device(model: Model, *, with_grads: bool = False) -> None:
    chunks = chunks_of(model)
    if any(map(is_offloaded, chunks)):
        raise ConfigError("The model is offloaded. Call load_megatron_param_and_grad() first.")
    if with_grads and any(is_offloaded(chunk, "grads") for chunk in chunks):
        raise ConfigError(
            "The gradients are offloaded. Call load_megatron_param_and_grad(load_grad=True) first."
        )


def flat_buffers(chunk: Any) -> list[Any]:
    """DDP's buffers, dense and expert. Each has `grad_data`, and `param_data` or `None`."""
    return [*chunk.buffers, *chunk.expert_parallel_buffers] if is_ddp(chunk) else []


def sync_params(model: Model) -> None:
    """Make every parameter that of the latest optimizer step. Collective over data parallelism.

    With `overlap_param_gather`, a step updates only this rank's shard until the next forward pass.
    """
    for chunk in map(_gathering_ddp, chunks_of(model)):
        # A chunk is brought up to date as it is offloaded.
        if is_ddp(chunk) and chunk.ddp_config.overlap_param_gather and not is_offloaded(chunk):
            chunk.start_param_sync(force_sync=True)


def _gathering_ddp(chunk: torch.nn.Module) -> Any:
    """For an unwrapped chunk, the DDP that gathers for it: only its forward hook leads there."""
    for hook in filter(inspect.isfunction, chunk._forward_pre_hooks.values()):
        if hook.__module__ == DistributedDataParallel.__module__:
            return inspect.getclosurevars(hook).nonlocals["self"]
    return chunk


def restore_grad_hooks(chunk: Any) -> None:
    """Hook DDP to each parameter's present gradient accumulator.

    torch replaces the accumulator when a parameter's data changes device, and DDP, hooked to the
    old one, would silently get no gradients.
    """
    if not is_ddp(chunk):
        return
    hooked = set(chunk.grad_accs)
    chunk.grad_accs = []
    for parameter in chunk.params_with_grad:
        if chunk.ddp_config.delay_wgrad_compute and vars(parameter).get("skip_backward_post_hook"):
            continue
        accumulator = torch.autograd.graph.get_gradient_edge(parameter).node
        if accumulator not in hooked:
            accumulator.register_hook(chunk._make_backward_post_hook(parameter))
        chunk.grad_accs.append(accumulator)


def inner_optimizers(optimizer: Any) -> list[Any]:
    """The Megatron optimizers that have parameters, out of a chain of them or a single one."""
    chain = getattr(optimizer, "chained_optimizers", None)
    if chain is None:
        return [] if optimizer.optimizer is None else [optimizer]
    return [inner for link in chain for inner in inner_optimizers(link)]
