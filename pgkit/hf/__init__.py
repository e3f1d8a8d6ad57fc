"""Hugging Face models in and out, under any layout."""

import pgkit._core.compat.megatron  # noqa: F401
from pgkit.hf._errors import PretrainedError
from pgkit.hf._gather import iter_weights
from pgkit.hf._load import from_pretrained
from pgkit.hf._save import save_pretrained

__all__ = ["PretrainedError", "from_pretrained", "iter_weights", "save_pretrained"]
