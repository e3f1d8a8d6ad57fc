"""Internal. Slice arithmetic over sharded tensors."""
