"""A plugin that runs PyPI's vLLM 0.24, which is built for CUDA, on a CPU.

The scheduler, the caches, the models and their loaders stay vLLM's. Only the compiled kernels are
replaced, by plain torch. It is no part of pgkit's wheel: `launch` puts it on the path.
"""


def choose_platform() -> str:
    return "torch_vllm.platform.TorchPlatform"
