"""Every rebinding, private call and version difference of Megatron and torch."""
