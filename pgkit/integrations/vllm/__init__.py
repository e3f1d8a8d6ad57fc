"""Hand a model's weights to vLLM."""

from typing import TYPE_CHECKING

from pgkit.errors import import_late

if TYPE_CHECKING:
    from pgkit.integrations.vllm.source import ModelSource

__all__ = ["ModelSource"]

if not TYPE_CHECKING:  # a source needs Megatron, which a worker may lack, and a vLLM of its own
    _MODULES = {"ModelSource": "source"}

    def __getattr__(name: str) -> object:
        if name not in _MODULES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return import_late(f"{__name__}.{_MODULES[name]}", name)
