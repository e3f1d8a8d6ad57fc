"""Megatron's model wrappers, `Float16Module` and DDP, and what is private in them."""

import functools
import inspect
from collections.abc import Mapping
from typing import Any

import torch
from megatron.core.distributed import DistributedDataParallel
from megatron.core.optimizer import MegatronOptimizer
from megatron.core.transformer.module import MegatronModule
from megatron.core.utils import unwrap_model

from pgkit.errors import ConfigError
from pgkit.protocols import Chunk, Model, SeveralParts
from pgkit.upstream.bindings import temporarily
from pgkit.upstream.patches import Scope, editing, under

_GRADIENT_WRITERS = ("reset", "scale_gradients")


def _as_list(model: object) -> list[Any]:
    return list(model) if isinstance(model, list | tuple | torch.nn.ModuleList) else [model]


def is_model(model: object) -> bool:
    chunks = _as_list(model)
    return bool(chunks) and all(isinstance(chunk, torch.nn.Module) for chunk in chunks)


def chunks_of(model: Model) -> list[Chunk]:
    """A model as a list of chunks, one per virtual stage."""
    chunks = _as_list(model)
    if isinstance(model, SeveralParts):
        raise ConfigError(
            "This call does not take a MultimodalModel. For its language model alone, pass "
            "model.language, on the ranks where that is not None."
        )
    if not is_model(chunks):
        kinds = ", ".join(type(chunk).__name__ for chunk in chunks) or "nothing"
        raise ConfigError(f"The model holds {kinds}. Pass a module, or a list of model chunks.")
    return chunks


def unwrap(chunk: torch.nn.Module) -> Chunk:
    unwrapped: Chunk = unwrap_model(chunk)
    return unwrapped


def is_ddp(chunk: torch.nn.Module) -> bool:
    return isinstance(chunk, DistributedDataParallel)


def flat_buffers(chunk: DistributedDataParallel) -> list[Any]:
    """DDP's buffers, dense and expert. Each has `grad_data`, and `param_data` or `None`."""
    return [*chunk.buffers, *chunk.expert_parallel_buffers] if is_ddp(chunk) else []


def bucket_groups(chunk: DistributedDataParallel) -> list[Any]:
    """DDP's groups of buckets, dense and expert."""
    return [*chunk.bucket_groups, *chunk.expert_parallel_bucket_groups]


def gather_parameters(chunk: torch.nn.Module) -> None:
    """With `overlap_param_gather`, a step updates only this rank's shard until the next pass."""
    if is_ddp(ddp := _gathering_ddp(chunk)) and ddp.ddp_config.overlap_param_gather:
        ddp.start_param_sync(force_sync=True)


def gathers_late(chunks: list[Chunk]) -> bool:
    """Whether a rank's weights lag behind the optimizer until a pass has gathered them."""
    return any(is_ddp(chunk) and chunk.ddp_config.overlap_param_gather for chunk in chunks)


def finish_reductions(chunk: DistributedDataParallel) -> None:
    """A backward pass that raised may have left some under way, and DDP then refuses the next."""
    for group in bucket_groups(chunk):
        if group.grad_reduce_handle is not None:
            group.grad_reduce_handle.wait()
            group.grad_reduce_handle = None


def refresh_caches(chunk: torch.nn.Module) -> None:
    """From 0.20, a module may cache values made from its weights until it is told to refresh."""
    for module in chunk.modules() if hasattr(MegatronModule, "refresh_cache") else ():
        if isinstance(module, MegatronModule):
            module.refresh_cache()


def _gathering_ddp(chunk: torch.nn.Module) -> DistributedDataParallel:
    """For an unwrapped chunk, the DDP that gathers for it: only its forward hook leads there."""
    for hook in filter(inspect.isfunction, chunk._forward_pre_hooks.values()):
        if hook.__module__ == DistributedDataParallel.__module__:
            return inspect.getclosurevars(hook).nonlocals["self"]
    return chunk


@editing(
    "glue", Scope.OBJECT, uses=(".distributed:DistributedDataParallel._make_backward_post_hook",)
)
def restore_grad_hooks(chunk: DistributedDataParallel) -> None:
    """Hooks DDP to each parameter's present gradient accumulator after an offload. torch replaces
    that when a parameter changes device, and DDP would silently get no gradients."""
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


@editing(
    "glue",
    Scope.OBJECT,
    *under(".distributed.param_and_grad_buffer:_ParamAndGradBuffer.", *_GRADIENT_WRITERS),
)
def write_gradients_on_host(
    chunk: DistributedDataParallel, copies: Mapping[torch.Tensor, torch.Tensor]
) -> None:
    """Points these methods at the host's copy of the gradients, while those are offloaded."""

    def on_host(buffer: Any, name: str, *args: object, **kwargs: object) -> None:
        with temporarily(buffer, grad_data=copies.get(buffer.grad_data, buffer.grad_data)):
            getattr(type(buffer), name)(buffer, *args, **kwargs)

    for buffer in flat_buffers(chunk):
        for name in _GRADIENT_WRITERS:
            vars(buffer)[name] = functools.partial(on_host, buffer, name)


def write_gradients_on_device(chunk: DistributedDataParallel) -> None:
    for buffer in flat_buffers(chunk):
        for name in _GRADIENT_WRITERS:
            vars(buffer).pop(name, None)


def inner_optimizers(optimizer: MegatronOptimizer) -> list[MegatronOptimizer]:
    """The Megatron optimizers that have parameters, out of a chain of them or a single one."""
    chain = getattr(optimizer, "chained_optimizers", None)
    if chain is None:
        return [] if optimizer.optimizer is None else [optimizer]
    return [inner for link in chain for inner in inner_optimizers(link)]
