"""Internal. The seam: every rebinding of Megatron, every version difference, running on a CPU."""
