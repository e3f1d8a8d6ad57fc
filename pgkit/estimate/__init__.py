"""The layouts that a model can take, and the memory that each needs. It needs no torch."""
