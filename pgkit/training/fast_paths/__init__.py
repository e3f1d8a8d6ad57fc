"""What a step runs in place of Megatron's slower code, with the same result."""
