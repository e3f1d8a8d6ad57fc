"""Mistral: Llama with a sliding window, and without biases."""

from pgkit.families.family import Family

_DEFAULTS = {"num_key_value_heads": 8, "max_position_embeddings": 131072, "sliding_window": 4096}
FAMILY = Family("mistral", "MistralForCausalLM", _DEFAULTS, window="all")
