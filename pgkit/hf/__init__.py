"""Hugging Face models in and out, under any layout."""

import pgkit.upstream.megatron  # noqa: F401
from pgkit.families.architecture import Architecture
from pgkit.families.family import Family
from pgkit.families.registry import register_family
from pgkit.families.table import WeightRow
from pgkit.hf.errors import PretrainedError
from pgkit.hf.export import iter_weights, weight_metadata
from pgkit.hf.load import from_pretrained
from pgkit.hf.lora import adapter_disabled
from pgkit.hf.save import save_pretrained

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
