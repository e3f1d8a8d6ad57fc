"""Qwen2: biases on queries, keys and values, and a window on the later layers."""

from pgkit.arguments import Json
from pgkit.families.family import Family
from pgkit.families.reads import Fields

QWEN: Json = {"num_key_value_heads": 32, "max_position_embeddings": 32768}
QWEN |= {"use_sliding_window": False, "sliding_window": 4096}


def is_later(config: Json, layer: int) -> bool:
    return layer >= Fields(config).count("max_window_layers", zero=True)


_DEFAULTS = QWEN | {"max_window_layers": 28}
FAMILY = Family("qwen2", "Qwen2ForCausalLM", _DEFAULTS, fixed={"qkv_bias": True}, window=is_later)
