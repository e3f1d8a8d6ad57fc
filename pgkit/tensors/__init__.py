"""A model's state as parts of whole tensors, and how those move between ranks."""
