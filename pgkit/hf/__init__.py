"""Hugging Face models in and out, under any layout."""

import pgkit._core.compat.megatron  # noqa: F401
from pgkit._core.families.architecture import Architecture
from pgkit._core.families.family import Family
from pgkit._core.families.registry import register_family
from pgkit._core.families.table import WeightRow
from pgkit.hf._errors import PretrainedError
from pgkit.hf._gather import iter_weights, weight_metadata
from pgkit.hf._load import from_pretrained
from pgkit.hf._lora import adapter_disabled
from pgkit.hf._save import save_pretrained

__all__ = [
    "Architecture",
    "Family",
    "PretrainedError",
    "WeightRow",
    "adapter_disabled",
    "from_pretrained",
    "iter_weights",
    "register_family",
    "save_pretrained",
    "weight_metadata",
]
