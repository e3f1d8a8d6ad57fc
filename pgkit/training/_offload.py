"""Move a model's and an optimizer's tensors to the host, and back."""

import weakref
from collections.abc import Iterable, Sequence
from typing import Any

import attrs
import torch
from torch import Tensor

from pgkit._core.arguments import as_flag
from pgkit._core.compat.megatron import wrappers
from pgkit._core.compat.megatron.wrappers import (
    Model,
    chunks_of,
    flat_buffers,
    inner_optimizers,
    unwrap,
)
from pgkit._core.compat.torch.internals import is_view
from pgkit._core.groups.resolve import find_collection, resolve_group
from pgkit._errors import ConfigError

_HOST = torch.device("cpu")
_offloaded_optimizers: "weakref.WeakKeyDictionary[Any, _Away]" = weakref.WeakKeyDictionary()


@attrs.define
class _Away:
    """Tensors that are on the host, and how to bring them back.

    A flat buffer keeps its storage object, emptied: DDP's buckets and the optimizer's shards are
    views of it, and they are all whole again once it is refilled.
    """

    device: torch.device
    emptied: list[tuple[Tensor, Tensor]] = attrs.Factory(list)
    views: list[tuple[Tensor, Tensor]] = attrs.Factory(list)
    loose: list[Tensor] = attrs.Factory(list)

    def take(self, flats: Iterable[Tensor], tensors: Iterable[Tensor]) -> None:
        hosts = {_address(flat): (flat, _host_copy(flat)) for flat in flats if flat.numel()}
        for tensor in {id(tensor): tensor for tensor in tensors}.values():
            if _address(tensor) in hosts:
                self.views.append((tensor, tensor.data))
                tensor.data = _same_place(tensor, *hosts[_address(tensor)])
            elif tensor.device == self.device:
                self.loose.append(tensor)
                tensor.data = _host_copy(tensor)
        for flat, host in hosts.values():
            self.emptied.append((flat, host))
            if flat.untyped_storage().resizable():  # one on a CPU is not, once NumPy has seen it
                flat.untyped_storage().resize_(0)

    def bring_back(self) -> None:
        for flat, host in self.emptied:
            if (storage := flat.untyped_storage()).resizable():
                storage.resize_(host.nbytes + int(flat.storage_offset()) * flat.itemsize)
            flat.detach().copy_(host)
        for tensor, view in self.views:
            tensor.data = view
        for tensor in self.loose:
            tensor.data = tensor.data.to(self.device)


@attrs.define
class _AwayChunk:
    device: torch.device
    params: _Away | None = None
    grads: _Away | None = None


def offload_megatron_param_and_grad(
    module_list: Model, offload_grad: bool = False, hybrid_engine: Any = None
) -> None:
    """Move parameters to the host, DDP's flat buffers included, and free their device memory.

    The parameters stay readable. A second call is harmless. With `overlap_param_gather`, the
    latest step's weights are gathered first, so all data-parallel ranks must call it.

    Args:
        module_list: The model's chunks.
        offload_grad: Move the gradients too.
        hybrid_engine: Move the flat buffers in its `memory_buffers[pp_rank]` instead, and point
            the parameters that were views of them at the copies.
    """
    chunks, offload_grad = chunks_of(module_list), as_flag("offload_grad", offload_grad)
    wrappers.sync_params(chunks)
    for chunk in chunks:
        away = wrappers.offloaded.setdefault(unwrap(chunk), _AwayChunk(_device_of(chunk)))
        flats = flat_buffers(chunk)
        if away.params is None:
            away.params = _Away(away.device)
            if hybrid_engine is None:
                data = [flat.param_data for flat in flats if flat.param_data is not None]
                away.params.take(data, chunk.parameters())
        if offload_grad and away.grads is None:
            away.grads = _Away(away.device)
            away.grads.take([flat.grad_data for flat in flats], _gradients(chunk))
    if hybrid_engine is not None:
        _move_engine(hybrid_engine, chunks, _HOST)
    torch.cuda.empty_cache()


def load_megatron_param_and_grad(
    module_list: Model,
    device_id: torch.device | str | int,
    load_grad: bool = False,
    hybrid_engine: Any = None,
) -> None:
    """Undo `offload_megatron_param_and_grad`. Parameters are views of DDP's buffers again.

    Args:
        module_list: The model's chunks.
        device_id: The device that they came from, such as `groups.device`.
        load_grad: Bring the gradients back too. Training needs them; a forward pass does not.
        hybrid_engine: As it was given for the offload.
    """
    chunks, load_grad = chunks_of(module_list), as_flag("load_grad", load_grad)
    device = _device(device_id, chunks)
    if hybrid_engine is not None:
        _move_engine(hybrid_engine, chunks, device)
    for chunk in chunks:
        away = wrappers.offloaded.get(unwrap(chunk))
        if away is None:
            continue
        if away.params:
            if away.device != device:
                raise ConfigError(
                    f"device_id={device_id!r}, but the model came from {away.device}, "
                    "where its groups and buffers are. Load it there."
                )
            away.params.bring_back()
            away.params = None
            wrappers.restore_grad_hooks(chunk)
        if load_grad and away.grads:
            away.grads.bring_back()
            away.grads = None
        if away.grads is None:
            del wrappers.offloaded[unwrap(chunk)]


def offload_megatron_optimizer(optimizer: Any) -> None:
    """Move an optimizer's state and fp32 master weights to the host. A second call is harmless."""
    for inner in inner_optimizers(optimizer):
        params = [param for group in inner.param_groups for param in group["params"]]
        if inner in _offloaded_optimizers or not params:
            continue
        # An fp32 model is its own master copy, and moves with the model's offload.
        masters = [p for p in params if not (isinstance(p, torch.nn.Parameter) or is_view(p))]
        for master in masters:
            master.grad = None  # made anew in each step
        state = [value for entry in inner.state.values() for value in entry.values()]
        devices = [p.device for p in params if not p.is_cpu]
        devices += [value.device for value in state if isinstance(value, Tensor) and value.is_cuda]
        away = _offloaded_optimizers[inner] = _Away(devices[0] if devices else _HOST)
        away.take([], [*masters, *(value for value in state if isinstance(value, Tensor))])
    torch.cuda.empty_cache()


def load_megatron_optimizer(optimizer: Any) -> None:
    """Undo `offload_megatron_optimizer`. A second call is harmless."""
    for inner in inner_optimizers(optimizer):
        if away := _offloaded_optimizers.pop(inner, None):
            away.bring_back()


def require_optimizer_on_device(optimizer: Any) -> None:
    if any(inner in _offloaded_optimizers for inner in inner_optimizers(optimizer)):
        raise ConfigError("The optimizer is offloaded. Call load_megatron_optimizer() first.")


def _gradients(chunk: Any) -> list[Tensor]:
    held = (getattr(p, name, None) for p in chunk.parameters() for name in ("main_grad", "grad"))
    return [gradient for gradient in held if gradient is not None]


def _device_of(chunk: Any) -> torch.device:
    device: torch.device = next(chunk.parameters(), torch.empty(0)).device
    return device


def _address(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


def _host_copy(tensor: Tensor) -> Tensor:
    return tensor.detach().to(_HOST, copy=True)


def _same_place(view: Tensor, flat: Tensor, copy: Tensor) -> Tensor:
    """The view of `copy` that `view` is of `flat`."""
    return copy.as_strided(view.shape, view.stride(), view.storage_offset() - flat.storage_offset())


def _device(device_id: torch.device | str | int, chunks: Sequence[Any]) -> torch.device:
    """As in `activate()`, a CUDA device means the CPU for a model on a CPU collection."""
    groups = find_collection(None, chunks)
    if (groups and groups.device.type == "cpu") or not torch.cuda.is_available():
        return _HOST
    return torch.empty(0, device=device_id).device  # fills in the index of a bare "cuda"


def _move_engine(engine: Any, chunks: list[Any], device: torch.device) -> None:
    stage = resolve_group("pp", groups=find_collection(None, chunks)).rank()
    tensors = [p for chunk in chunks for p in chunk.parameters()]
    for buffer in engine.memory_buffers[stage].values():
        flat = buffer.data
        moved = flat.to(device, copy=flat.device == _HOST)
        for tensor in tensors:
            if _address(tensor) == _address(flat):
                tensor.data = _same_place(tensor, flat, moved)
        buffer.data = moved
