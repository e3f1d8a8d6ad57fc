"""Layers in plain torch, for what Megatron has only with Transformer Engine or not at all."""
