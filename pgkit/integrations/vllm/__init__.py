"""Hand a model's weights to vLLM."""

from typing import TYPE_CHECKING

from pgkit.errors import import_late

if TYPE_CHECKING:
    from pgkit.integrations.vllm.receiver import LLMReceiver
    from pgkit.integrations.vllm.source import ModelSource
    from pgkit.integrations.vllm.worker import WorkerExtension

__all__ = ["LLMReceiver", "ModelSource", "WorkerExtension"]

if not TYPE_CHECKING:  # a source needs Megatron, which a worker may lack, and a vLLM of its own
    _MODULES = {"LLMReceiver": "receiver", "ModelSource": "source", "WorkerExtension": "worker"}

    def __getattr__(name: str) -> object:
        if name not in _MODULES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return import_late(f"{__name__}.{_MODULES[name]}", name)
