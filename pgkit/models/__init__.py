"""What pgkit knows about a model, and what it adds to one: layers, heads and LoRA."""
