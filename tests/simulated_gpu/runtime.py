"""What `torch.cuda` needs beneath it. torch's own Python stays, with its lazy initialisation."""

import contextlib
import types

import torch

from tests.simulated_gpu import communicator
from tests.simulated_gpu.compiled import native
from tests.simulated_gpu.streams import Event, Stream, index_of, wait_for_device

MEMORY = 80 << 30
MOST_DEVICES = 16
_stock_resize, _stock_tolist = torch.UntypedStorage.resize_, torch.Tensor.tolist


def install():
    vars(torch._C).update(
        _cuda_init=_initialise,
        _cuda_getDeviceCount=native().count_devices,
        _cuda_getDevice=native().get_device,
        _cuda_setDevice=_set_device,
        _cuda_hasPrimaryContext=native().context_exists,
        _cuda_synchronize=_synchronize,
        _cuda_memoryStats=_memory_stats,
        _cuda_resetPeakMemoryStats=native().reset_peak,
        _cuda_emptyCache=_nothing,
        _cuda_ipc_collect=_nothing,
    )
    generators = map(torch.ops.simulated_gpu.default_generator, range(MOST_DEVICES))
    vars(torch.cuda).update(
        default_generators=tuple(generators),
        device_count=_device_count,
        is_initialized=_is_initialized,
        _exchange_device=_exchange_device,
        _maybe_exchange_device=_exchange_device,
        _get_device_properties=_properties,
        _cudart=types.SimpleNamespace(
            cudaHostRegister=lambda address, size, flags: native().pin(address, size) or 0,
            cudaHostUnregister=lambda address: native().unpin(address) or 0,
            cudaMemGetInfo=lambda index: (MEMORY - native().bytes_allocated(index), MEMORY),
        ),
        is_bf16_supported=lambda including_emulation=True: True,
        is_current_stream_capturing=lambda: False,
        Event=Event,
        Stream=Stream,
        current_stream=lambda device=None: Stream(device),
        default_stream=lambda device=None: Stream(device),
        stream=lambda stream: contextlib.nullcontext(),
        set_stream=lambda stream: None,
    )
    torch.cuda.random.device_count = _device_count
    torch.cuda.nccl.version = lambda: (2, 28, 9)
    vars(torch.cuda.nvtx).update(range_push=_nothing, range_pop=_nothing, mark=_nothing)
    # These two ask the driver whether the build has code for the GPU.
    checks = (torch.cuda._check_capability, torch.cuda._check_cubins)
    torch.cuda._queued_calls[:] = [c for c in torch.cuda._queued_calls if c[0] not in checks]
    torch.Tensor.record_stream = _nothing
    torch.Tensor.tolist = _tolist
    torch.UntypedStorage.__new__ = staticmethod(_new_storage)
    torch.UntypedStorage.resize_ = _resize_storage


def _nothing(*args, **kwargs):
    pass


def _device_count():
    return native().count_devices()


def _is_initialized():
    """A rank that sees no device may have forked from a process that did."""
    return torch.cuda._initialized and _device_count() > 0


def _initialise():
    if not _device_count():
        raise RuntimeError("No CUDA GPUs are available")


def _exchange_device(index):
    if index < 0:
        return -1
    torch.cuda.init()
    if index >= _device_count():
        raise RuntimeError(f"CUDA error: invalid device ordinal {index}")
    before = native().get_device()
    native().set_device(index)
    return before


def _set_device(index):
    _exchange_device(index)
    native().make_context(index)


def _synchronize():
    index = index_of(None)
    communicator.finish_all(index)
    wait_for_device(index, "synchronize")


def _properties(index):
    return types.SimpleNamespace(
        name="simulated GPU", major=9, minor=0, total_memory=MEMORY, multi_processor_count=132
    )


def _memory_stats(index):
    counts = {"current": native().bytes_allocated(index), "peak": native().bytes_at_peak(index)}
    return {"allocated_bytes": {"all": counts}, "reserved_bytes": {"all": counts}}


def _tolist(tensor):
    """torch's own reads the host's memory with no operator, so no late copy would be noticed."""
    return _stock_tolist(tensor.clone() if tensor.is_cpu else tensor)


def _new_storage(cls, *args, **kwargs):
    """torch's own asks CUDA's allocator by name, or else knows of none."""
    device = kwargs.get("device")
    if device is None or torch.device(device).type != "cuda":
        return torch._C.StorageBase.__new__(cls, *args, **kwargs)
    return torch.empty(*args or [0], dtype=torch.uint8, device=device).untyped_storage()


def _resize_storage(storage, size):
    if storage.device.type != "cuda":
        return _stock_resize(storage, size)
    if not native().resize_storage(storage._cdata, size):
        raise RuntimeError("resize_ frees a tensor of a collective that was not waited for")
    return storage
