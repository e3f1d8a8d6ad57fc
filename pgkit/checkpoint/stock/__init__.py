"""Resume stock Megatron's checkpoints, and let stock Megatron resume pgkit's."""
