"""A layout on nodes, and its picture. It needs no torch."""
