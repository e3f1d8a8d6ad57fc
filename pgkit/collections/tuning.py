"""Give NCCL and UCC a role's options. On other backends those mean nothing."""

import contextlib
import os
from collections.abc import Iterator

import torch
import torch.distributed as dist

from pgkit.collections.backends import current_gpu
from pgkit.collections.options import GroupOptions
from pgkit.errors import ConfigError

_SHARP = "NCCL_COLLNET_ENABLE"
# What Megatron sets for a pipeline on UCC.
_FOR_UCC = {
    "TORCH_UCC_BLOCKING_WAIT": "none",
    "UCC_EC_CUDA_STREAM_TASK_MODE": "driver",
    "UCX_TLS": "ib,cuda_copy",
    "NSYS_UCP_COMM_PARAMS": "1",
    "UCX_RNDV_THRESH": "0",
    "UCX_NET_DEVICES": "all",
    "UCC_CL_BASIC_TLS": "^sharp,nccl",
}


def nccl_options(options: GroupOptions) -> object:
    """A `ProcessGroupNCCL.Options`, or `None` if `options` has nothing for NCCL."""
    if not (options.high_priority or options.nccl):
        return None
    made = dist.ProcessGroupNCCL.Options(is_high_priority_stream=options.high_priority)
    for name, value in options.nccl:
        if not hasattr(made.config, name):
            raise ConfigError(f"The NCCL of torch {torch.__version__} has no {name}. Leave it out.")
        setattr(made.config, name, value)
    return made


def prepare_ucc() -> None:
    for name, value in _FOR_UCC.items():
        os.environ.setdefault(name, value)


@contextlib.contextmanager
def with_sharp() -> Iterator[None]:
    """Turn SHARP on for the communicators that `connect` inside the block."""
    before, os.environ[_SHARP] = os.environ.get(_SHARP), "1"
    try:
        yield
    finally:
        if before is None:
            del os.environ[_SHARP]
        else:
            os.environ[_SHARP] = before


def connect(group: dist.ProcessGroup) -> None:
    """Make NCCL connect now, and not at the group's first collective."""
    gpu = current_gpu(group)
    dist.barrier(group, device_ids=[gpu.index])
    torch.cuda.synchronize(gpu)
