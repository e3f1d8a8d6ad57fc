"""Timers that measure nothing."""


class _IdleTimer:
    def _ignore(self, *args: object, **kwargs: object) -> None:
        return None

    start = stop = reset = set_elapsed = set_barrier_group = _ignore

    def elapsed(self, reset: bool = True, barrier: bool = False) -> float:
        return 0.0

    def active_time(self) -> float:
        return 0.0


class FakeTimers:
    """Stands in for Megatron's `Timers`. It never waits at a barrier, and every time is zero."""

    def __call__(self, name: str = "", log_level: int | None = None) -> _IdleTimer:
        return _IdleTimer()

    def get_all_timers_string(self, *args: object, **kwargs: object) -> str:
        return ""

    def log(self, *args: object, **kwargs: object) -> None:
        return None

    def write(self, *args: object, **kwargs: object) -> None:
        return None

    def __eq__(self, other: object) -> bool:
        return isinstance(other, FakeTimers)  # so that configs which hold them compare equal

    def __hash__(self) -> int:
        return hash(FakeTimers)
