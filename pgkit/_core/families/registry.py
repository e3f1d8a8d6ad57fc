"""The families that pgkit knows."""

from pgkit._core.families import llama, mistral, mixtral, qwen2, qwen3, qwen3_moe
from pgkit._core.families.family import Family

_MODULES = (llama, mistral, qwen2, qwen3, mixtral, qwen3_moe)
FAMILIES: dict[str, Family] = {module.FAMILY.model_type: module.FAMILY for module in _MODULES}
LOOKALIKES = ("llava", "llada", "llasa")  # other models, whose names are one letter from a family's
