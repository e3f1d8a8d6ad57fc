"""vLLM's own CPU platform, without its compiled library."""

from typing import Any

from vllm.platforms.cpu import CpuPlatform


class TorchPlatform(CpuPlatform):
    @classmethod
    def import_kernels(cls) -> None:
        """The wheel has only CUDA's."""

    @classmethod
    def apply_config_platform_defaults(cls, vllm_config: Any) -> None:
        # Norms, activations and rotary embeddings then run the torch versions that vLLM has.
        vllm_config.compilation_config.custom_ops = ["none"]
