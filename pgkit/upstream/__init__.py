"""What pgkit patches in Megatron and torch, and its calls of what is private in them."""
