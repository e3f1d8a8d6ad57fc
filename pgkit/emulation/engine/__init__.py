"""The part of Transformer Engine that Megatron calls, in plain torch, under the same names."""
