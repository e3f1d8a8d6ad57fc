"""Llama."""

from pgkit.families.family import Family

FAMILY = Family("llama", "LlamaForCausalLM", {"attention_bias": False, "mlp_bias": False})
