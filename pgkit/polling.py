"""Wait for something that can only be looked at, such as a key in a store."""

import time
from collections.abc import Iterator


def polls(seconds: float, crowd: int = 1) -> Iterator[None]:
    """Yield until `seconds` have passed: often at first, then sparing the store.

    A `crowd` of ranks that all do this make 10,000 polls a second at most.
    """
    start = time.monotonic()
    yield
    while (waited := time.monotonic() - start) < seconds:
        time.sleep(max(min(0.0005 + waited / 20, 0.25), crowd / 10_000))
        yield
