"""torch's private parts, and what it has no call for."""
