"""Keep Python's garbage collector from searching a heap that only grows."""

import contextlib
import gc
from collections.abc import Iterator


@contextlib.contextmanager
def one_collection() -> Iterator[None]:
    """For a large import: collect once after it, and not again and again as it goes."""
    if not gc.isenabled():
        yield
        return
    gc.disable()
    try:
        yield
        gc.collect()  # or the new objects would be searched once in each generation
    finally:
        gc.enable()
