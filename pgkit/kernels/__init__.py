"""Arithmetic in plain torch, which pgkit's layers and its emulation share. It needs no Megatron."""
