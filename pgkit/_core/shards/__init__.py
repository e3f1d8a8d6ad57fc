"""Slice arithmetic over sharded tensors."""
