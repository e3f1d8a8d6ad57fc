"""What a backend's name means. torch's may be `"nccl"`, `"cpu:gloo,cuda:nccl"` or `"undefined"`."""

import os
from collections.abc import Iterable

import torch
import torch.distributed as dist
from torch.distributed import ProcessGroup

from pgkit.emulation.no_gpu import gloo_for_nccl
from pgkit.errors import ConfigError, did_you_mean
from pgkit.upstream.torch import internals

_LOCAL_RANK_VARIABLES = ("LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_RANK", "SLURM_LOCALID")


def backend_of(group: ProcessGroup | None = None) -> str:
    """What `group` runs on, as `device:backend` pairs.

    After a bare `init_process_group()`, `get_backend` says only "undefined".
    """
    return str(dist.get_backend_config(group))


def is_nccl(backend: str) -> bool:
    """Whether `backend` is NCCL, also under a name such as `nccl2` or `nccl-lazy`."""
    return "nccl" in backend.lower()


def is_fake(backend: str) -> bool:
    """torch's fake backend plays one rank of a large world, so no other ever answers."""
    return set(_names_in(backend)) == {"fake"}


def checked_backend(backend: str | None) -> str:
    """A name to make groups with. The default group's, unless one is given."""
    if backend is None:
        return str(dist.get_backend())
    backend = gloo_for_nccl(str(backend))
    for name in _names_in(backend):
        if not dist.is_backend_available(name):
            available = list(filter(dist.is_backend_available, dist.Backend.backend_list))
            raise ConfigError(
                f"backend={backend!r} is not available.{did_you_mean(name, available)} "
                "Leave it out to use the default group's."
            )
    return backend.lower()


def side_backend(wanted: str | None, device: torch.device, size: int) -> str | None:
    """The backend for a further group of `size` ranks on `device`. `None` is the default one."""
    world = backend_of()
    if is_fake(world):
        if wanted and size > 1:
            raise ConfigError(
                "Checkpoints, Hugging Face files and resharding need real ranks, and the default "
                "group's backend is torch's fake one. Use gloo or NCCL."
            )
        return None
    if wanted is None and f"{device.type}:" not in world:
        return "gloo" if device.type == "cpu" else "nccl"
    return wanted


def real_backend(groups: Iterable[ProcessGroup]) -> str | None:
    """The backend of the first of `groups` that is not fake, as a mesh's dimension may be."""
    return next((str(dist.get_backend(g)) for g in groups if not is_fake(backend_of(g))), None)


def device_of(group: ProcessGroup | None = None) -> torch.device:
    """Where the tensors for `group` go: the current GPU if it has NCCL or serves only GPUs."""
    backend = backend_of(group)
    only_gpus = all(pair.startswith("cuda:") for pair in backend.split(","))
    if (is_nccl(backend) or only_gpus) and torch.cuda.is_available():
        return current_gpu(group)
    return torch.device("cpu")


def current_gpu(group: ProcessGroup | None = None) -> torch.device:
    """The GPU that the script has chosen. If it has chosen none, one is made current for it.

    That is the one which torch has bound `group` or the default group to, or else `LOCAL_RANK`'s.
    """
    if not internals.gpu_was_chosen() and (count := torch.cuda.device_count()):
        bound = (each.bound_device_id for each in (group, dist.group.WORLD) if each is not None)
        indexes = (device.index for device in bound if device and device.type == "cuda")
        local = next(filter(None, map(os.environ.get, _LOCAL_RANK_VARIABLES)), "0")
        torch.cuda.set_device(next(indexes, int(local) % count))
    return torch.device("cuda", internals.current_cuda_index())


def gpu_to_bind(backend: str) -> torch.device | None:
    """The GPU to name for a new group, where torch would otherwise guess one from `LOCAL_RANK`."""
    if not (internals.nccl_binds_at_creation() and torch.cuda.is_available()):
        return None
    return current_gpu() if runs_on_nccl(backend) else None


def runs_on_nccl(backend: str) -> bool:
    """Whether a new group with this `backend` would use NCCL for tensors on a GPU."""
    return is_nccl(str(dist.BackendConfig(dist.Backend(backend))))


def _names_in(backend: str) -> list[str]:
    return [pair.rpartition(":")[2] for pair in backend.lower().split(",")]
