"""Qwen3: Qwen2 with norms on queries and keys in place of the biases."""

from pgkit.families.family import Family
from pgkit.families.qwen2 import QWEN, is_later

_DEFAULTS = QWEN | {"max_window_layers": 28, "head_dim": 128, "attention_bias": False}
FAMILY = Family("qwen3", "Qwen3ForCausalLM", _DEFAULTS, fixed={"qk_norm": True}, window=is_later)
