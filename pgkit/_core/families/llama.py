"""Llama."""

from pgkit._core.families.family import COMMON, Family

_DEFAULTS = {"num_key_value_heads": None, "max_position_embeddings": 2048}
_BIASES = {"attention_bias": False, "mlp_bias": False}
FAMILY = Family("llama", "LlamaForCausalLM", COMMON | _DEFAULTS | _BIASES)
