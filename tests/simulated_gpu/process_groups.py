"""Puts the simulated NCCL into torch's process groups, which torch's own code then makes.

A group can hold only a backend that is written in C++. So it holds torch's fake one for CUDA, and
its methods pass calls on to the simulated one.
"""

import weakref

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import FakeProcessGroup
from torch.distributed import ProcessGroup
from torch.distributed import distributed_c10d as c10d
from torch.utils._pytree import tree_leaves, tree_map_only

from tests.simulated_gpu import nccl
from tests.simulated_gpu.collectives import Collectives
from tests.simulated_gpu.streams import wait_for_device

_MESSAGES = ("send", "recv")
_backends = weakref.WeakKeyDictionary()


def install():
    if hasattr(c10d, "_nccl2_device"):
        c10d.ProcessGroupNCCL2 = dist.ProcessGroupNCCL2 = backend_class = nccl.EagerBackend
    else:
        backend_class = nccl.LazyBackend
    c10d.ProcessGroupNCCL = dist.ProcessGroupNCCL = backend_class
    c10d._NCCL_AVAILABLE, c10d.default_pg_nccl_timeout = True, nccl.DEFAULT_TIMEOUT

    collectives = [name for name in vars(Collectives) if not name.startswith("__")]
    for name in (*collectives, *_MESSAGES):
        _wrap(name, _operation)
    _wrap("barrier", _barrier)
    _wrap("_register_backend", _register_backend)
    _wrap("_get_backend", _get_backend)
    for name in ("_start_coalescing", "_end_coalescing"):
        _wrap(name, _coalescing)
    for name in ("abort", "shutdown"):
        _wrap(name, _closing)


def _wrap(name, wrapper):
    """`wrapper` is given torch's own method, and then the call's arguments."""
    if stock := getattr(ProcessGroup, name, None):
        setattr(ProcessGroup, name, lambda *args, **kwargs: wrapper(stock, *args, **kwargs))


def _register_backend(stock, group, device, backend_type, backend=None):
    if isinstance(backend, nccl.Backend):
        _backends[group] = backend
        if group.bound_device_id:
            backend.eager_connect_single_device(group.bound_device_id)
        backend = FakeProcessGroup._create_internal(backend.rank(), backend.size())
    stock(group, device, backend_type, backend)


def _get_backend(stock, group, device):
    return _backend_for(group, device) or stock(group, device)


def _backend_for(group, device):
    return _backends.get(group) if torch.device(device).type == "cuda" else None


def _operation(stock, group, *args, **kwargs):
    on_device = [x for x in tree_leaves(args) if isinstance(x, torch.Tensor) and x.is_cuda]
    if not on_device:
        return stock(group, *args, **kwargs)
    if backend := _backends.get(group):
        return getattr(backend, stock.__name__)(*args, **kwargs)
    # gloo copies a collective's tensors to the host and back.
    if group._get_backend(on_device[0].device).name() == "gloo":
        if stock.__name__ in _MESSAGES:
            raise RuntimeError("gloo cannot send or receive a tensor that is on a device")
        wait_for_device(on_device[0].device.index, "collective on gloo")
    on_host = torch.ops.simulated_gpu.on_host
    args = tree_map_only(torch.Tensor, lambda x: on_host(x.detach()) if x.is_cuda else x, args)
    return stock(group, *args, **kwargs)


def _barrier(stock, group, opts=None):
    opts = opts or dist.BarrierOptions()
    has_only_nccl = group._device_types == [torch.device("cuda")]
    if backend := _backend_for(group, "cuda" if has_only_nccl else opts.device):
        return backend.barrier(opts)
    opts.device, opts.device_ids = torch.device("cpu"), []
    return stock(group, opts)


def _coalescing(stock, group, device):
    if backend := _backend_for(group, device):
        return getattr(backend, stock.__name__)()
    return stock(group, device)


def _closing(stock, group):
    if backend := _backends.get(group):
        getattr(backend, stock.__name__)()
    stock(group)
