"""One measurement beside its peer's."""

import attrs


@attrs.frozen
class Row:
    """Less is better, so pgkit is ahead when `ratio` is above 1. `goal` is the ratio aimed for."""

    what: str
    unit: str
    pgkit: float
    peer_name: str
    peer: float
    goal: float | None = None

    @property
    def ratio(self) -> float:
        return self.peer / self.pgkit if self.pgkit else float("inf")
