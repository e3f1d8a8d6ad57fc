"""One table of config fields and weight names per model family. It needs no torch."""
