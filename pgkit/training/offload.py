"""Move a model's and an optimizer's tensors to the host, and back."""

import functools
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from pgkit.arguments import as_flag
from pgkit.collections.resolve import find_collection, resolve_group
from pgkit.errors import ConfigError
from pgkit.models.host import HOST, Offloaded, same_place, storage_address
from pgkit.models.parts import Parts
from pgkit.models.record import optimizer_record, record_of, sync_params
from pgkit.protocols import Chunk, Model, Optimizer
from pgkit.upstream.megatron.hybrid import device_copies
from pgkit.upstream.megatron.wrappers import (
    chunks_of,
    flat_buffers,
    inner_optimizers,
    restore_grad_hooks,
    write_gradients_on_device,
    write_gradients_on_host,
)
from pgkit.upstream.torch.internals import is_view
from pgkit.upstream.torch.live import tensors_by_storage


def offload_megatron_param_and_grad(
    module_list: Model | Parts, offload_grad: bool = False, hybrid_engine: object = None
) -> None:
    """Move parameters to the host, DDP's flat buffers included, and free their device memory.

    The parameters can be read and written on the host. Views that were taken of them, such as a
    `state_dict()`, move with them. A second call is harmless. With `overlap_param_gather`, the
    latest step's weights are gathered first, so all data-parallel ranks must call it.

    Args:
        module_list: The model's chunks.
        offload_grad: Move the gradients too.
        hybrid_engine: Move the flat buffers in its `memory_buffers[pp_rank]` instead, and point
            the parameters that were views of them at the copies.
    """
    chunks = _chunks(module_list, hybrid_engine)
    _offload(chunks, hybrid_engine, gradients=as_flag("offload_grad", offload_grad), dead=False)


def offload_between_steps(model: Model | Parts) -> None:
    """For a model that only pgkit steps. Its gradients are freed, unless they are pending."""
    chunks = _chunks(model, None)
    _offload(chunks, None, gradients=True, dead=not any(record_of(c).pending for c in chunks))


def _offload(chunks: list[Chunk], hybrid_engine: object, *, gradients: bool, dead: bool) -> None:
    sync_params(chunks)
    viewers = _viewers_of(p for chunk in chunks for p in chunk.parameters())
    for chunk in chunks:
        record, flats = record_of(chunk), flat_buffers(chunk)
        if record.offloaded_params is None:
            record.offloaded_params = Offloaded(next(chunk.parameters(), torch.empty(0)).device)
            if hybrid_engine is None:
                data = [flat.param_data for flat in flats if flat.param_data is not None]
                record.offloaded_params.take(data, chunk.parameters(), viewers())
        if gradients and record.offloaded_grads is None:
            away = record.offloaded_grads = Offloaded(record.offloaded_params.device)
            away.take([flat.grad_data for flat in flats], _gradients(chunk), viewers(), dead=dead)
            write_gradients_on_host(chunk, dict(away.emptied))
    if hybrid_engine is not None:
        _move_engine(hybrid_engine, chunks, HOST)
    torch.cuda.empty_cache()


def load_megatron_param_and_grad(
    module_list: Model | Parts,
    device_id: torch.device | str | int,
    load_grad: bool = False,
    hybrid_engine: object = None,
) -> None:
    """Undo `offload_megatron_param_and_grad`. Parameters are views of DDP's buffers again.

    Args:
        module_list: The model's chunks.
        device_id: The device that they came from, such as `groups.device`.
        load_grad: Bring the gradients back too. Training needs them; a forward pass does not.
        hybrid_engine: As it was given for the offload.
    """
    chunks, load_grad = _chunks(module_list, hybrid_engine), as_flag("load_grad", load_grad)
    device = _device(device_id, chunks[:1] if isinstance(module_list, Parts) else chunks)
    if hybrid_engine is not None:
        _move_engine(hybrid_engine, chunks, device)
    for chunk in chunks:
        record = record_of(chunk)
        if away := record.offloaded_params:
            if away.device != device:
                raise ConfigError(
                    f"device_id={device_id!r}, but the model came from {away.device}, "
                    "where its groups and buffers are. Load it there."
                )
            away.bring_back()
            record.offloaded_params = None
            restore_grad_hooks(chunk)
        if load_grad and record.offloaded_grads:
            record.offloaded_grads.bring_back()
            record.offloaded_grads = None
            write_gradients_on_device(chunk)


def offload_megatron_optimizer(optimizer: Optimizer) -> None:
    """Move an optimizer's state and fp32 master weights to the host. A second call is harmless."""
    groups = (group for inner in inner_optimizers(optimizer) for group in inner.param_groups)
    viewers = _viewers_of(param for group in groups for param in group["params"])
    for inner in inner_optimizers(optimizer):
        params = [param for group in inner.param_groups for param in group["params"]]
        if (record := optimizer_record(inner.optimizer)).offloaded or not params:
            continue
        params += device_copies(inner.optimizer)
        # An fp32 model is its own master copy, and moves with the model's offload.
        masters = [p for p in params if not (isinstance(p, torch.nn.Parameter) or is_view(p))]
        for master in masters:
            master.grad = None  # made anew in each step
        stepped = set(map(id, params))  # the offloading optimizer lists them among its state
        state = [
            v for entry in inner.state.values() for v in entry.values() if id(v) not in stepped
        ]
        devices = [p.device for p in params if not p.is_cpu]
        devices += [value.device for value in state if isinstance(value, Tensor) and value.is_cuda]
        # An fp32 model that left first has taken the optimizer's shards along.
        away = record.offloaded = Offloaded(
            devices[0] if devices else inner.get_loss_scale().device
        )
        tensors = [*masters, *(value for value in state if isinstance(value, Tensor))]
        away.take([], tensors, viewers())
    torch.cuda.empty_cache()


def load_megatron_optimizer(optimizer: Optimizer) -> None:
    """Undo `offload_megatron_optimizer`. A second call is harmless."""
    for inner in inner_optimizers(optimizer):
        if away := (record := optimizer_record(inner.optimizer)).offloaded:
            away.bring_back()
            record.offloaded = None


def _chunks(model: Model | Parts, hybrid_engine: object) -> list[Chunk]:
    if not isinstance(model, Parts):
        return chunks_of(model)
    if hybrid_engine is not None:
        raise ConfigError("hybrid_engine cannot move a MultimodalModel. Leave it out.")
    return model.chunks


def _viewers_of(tensors: Iterable[Tensor]) -> Callable[[], dict[int, list[Tensor]]]:
    """The search takes a while, so it is made only when needed, and once."""
    return functools.cache(lambda: tensors_by_storage(next(iter(tensors), torch.empty(0))))


def _gradients(chunk: Chunk) -> list[Tensor]:
    held = (getattr(p, name, None) for p in chunk.parameters() for name in ("main_grad", "grad"))
    return [gradient for gradient in held if gradient is not None]


def _device(device_id: torch.device | str | int, chunks: list[Chunk]) -> torch.device:
    """As in `activate()`, a CUDA device means the CPU for a model on a CPU collection."""
    groups = find_collection(None, chunks)
    if (groups and groups.device.type == "cpu") or not torch.cuda.is_available():
        return HOST
    return torch.empty(0, device=device_id).device  # fills in the index of a bare "cuda"


def _move_engine(engine: Any, chunks: list[Chunk], device: torch.device) -> None:
    stage = resolve_group("pp", groups=find_collection(None, chunks)).rank()
    tensors = [p for chunk in chunks for p in chunk.parameters()]
    for buffer in engine.memory_buffers[stage].values():
        flat = buffer.data
        moved = flat.to(device, copy=flat.device == HOST)
        for tensor in tensors:
            if storage_address(tensor) == storage_address(flat):
                tensor.data = same_place(tensor, flat, moved)
        buffer.data = moved
