"""The checks of `pgkit doctor`. They start even where Megatron cannot be imported."""
