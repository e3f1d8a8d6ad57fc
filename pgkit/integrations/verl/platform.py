"""The platform that verl lacks: a machine with no accelerator."""

import contextlib
import os
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any

import torch
from verl.plugin.platform import platform_manager
from verl.plugin.platform.platform_cuda import PlatformCUDA


def _nothing(*args: object, **kwargs: object) -> None:
    return None


_COUNTERS = ("memory_allocated", "memory_reserved", "max_memory_allocated", "max_memory_reserved")
_DEVICE = SimpleNamespace(
    **dict.fromkeys(
        ("set_device", "synchronize", "empty_cache", "reset_peak_memory_stats"), _nothing
    ),
    **dict.fromkeys(_COUNTERS, lambda *args: 0),
    is_available=lambda: False,
    device_count=lambda: 0,
    current_device=lambda: "cpu",
    get_device_name=lambda *args: "CPU",
    mem_get_info=lambda *args: (0, 0),
    manual_seed=torch.manual_seed,
    manual_seed_all=torch.manual_seed,
)


class CpuPlatform(PlatformCUDA):  # type: ignore[misc]
    """Ray's resources stay CUDA's, so a driver without a GPU can still place workers on GPUs."""

    device_name = vendor_name = "cpu"
    device_module: Any = _DEVICE
    set_device = synchronize = set_allocator_settings = empty_cache = _nothing
    profiler_start = profiler_stop = cudart = _nothing

    def is_available(self) -> bool:
        return True

    def is_platform_available(self, use_smi_check: bool = False) -> bool:
        return True  # it is registered last, so verl takes it only if it finds no other

    def current_device(self) -> str:
        return "cpu"

    def communication_backend_name(self) -> str:
        return "gloo"

    def is_ipc_supported(self) -> bool:
        return False

    @contextlib.contextmanager
    def nvtx_range(self, msg: str) -> Iterator[None]:
        yield


def supply_cpu_platform() -> None:
    platform_manager.PlatformRegistry.register("cpu")(CpuPlatform)
    present = platform_manager.get_platform()  # verl may have fallen back to CUDA already
    if not (os.environ.get("VERL_PLATFORM") or present.is_platform_available(use_smi_check=True)):
        platform_manager.set_platform(CpuPlatform())
    if isinstance(platform_manager.get_platform(), CpuPlatform):
        from verl.utils import distributed

        # verl asks for the backend "cpu:gloo,<device>:gloo", and torch refuses one device twice.
        distributed.get_device_name = lambda: "cuda"
