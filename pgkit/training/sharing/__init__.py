"""Compute the tokens that a microbatch's samples begin with in common only once."""
