"""pgkit's Transformer Engine path on the simulated GPU, with the library in plain torch."""
