"""What pgkit patches in Megatron and torch, and its calls of what is private in them.

`patches` is the registry. The patches themselves are in `megatron` and `torch` here, in
`pgkit.emulation` for a CPU, and in `pgkit.training`, whose `fast_paths` has those for speed.
"""
