"""Place ranks on GPUs, of which there may be fewer."""

import uuid

from pgkit.errors import ConfigError

# What `--rank-backend nccl` puts in gloo's place. A test written for gloo may still reduce a CPU
# tensor, while its collections, and so its models, are on the GPU.
NCCL_FOR_GLOO = "cpu:gloo,cuda:nccl"


def gpu_count() -> int:
    import torch

    return torch.cuda.device_count()


def require_gpu(setting: str) -> None:
    if not gpu_count():
        raise ConfigError(
            f"{setting} needs a GPU, and torch sees none. Check CUDA_VISIBLE_DEVICES and that "
            "torch is a CUDA build, or use gloo."
        )


def sharing_variables(rank: int, world_size: int, gpus: int) -> dict[str, str]:
    """The environment in which NCCL accepts more ranks than GPUs. Empty if each has its own.

    NCCL refuses two ranks of one host on one GPU. So each rank poses as a host, and they talk
    through sockets.
    """
    if not 0 < gpus < world_size:
        return {}
    return {
        "LOCAL_RANK": str(rank % gpus),  # programs and torch take it for the GPU's index
        "LOCAL_WORLD_SIZE": str(gpus),
        "NCCL_HOSTID": f"pgkit-{uuid.uuid4().hex}",
        "NCCL_SOCKET_IFNAME": "lo",
        "NCCL_IB_DISABLE": "1",
    }
