"""Model families: one module for each, and one table of weights. It needs no torch."""
