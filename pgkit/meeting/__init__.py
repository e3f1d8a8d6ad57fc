"""Processes meet in torch's store, which works when collectives do not. It needs no Megatron."""
