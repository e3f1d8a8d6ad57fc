"""Qwen2: biases on queries, keys and values, and a window on the later layers."""

from pgkit._core.families.family import COMMON, Family

QWEN = COMMON | {"num_key_value_heads": 32, "max_position_embeddings": 32768}
QWEN |= {"use_sliding_window": False, "sliding_window": 4096}
_DEFAULTS = QWEN | {"max_window_layers": 28}
FAMILY = Family("qwen2", "Qwen2ForCausalLM", _DEFAULTS, fixed={"qkv_bias": True}, window="by_layer")
