"""A language model with encoders, each on a layout of its own."""
