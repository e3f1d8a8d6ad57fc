"""See who reads Megatron's global parallel state."""

import contextlib
import sys
from collections.abc import Callable, Iterator
from types import FrameType

import attrs

from pgkit.arguments import as_flag
from pgkit.errors import GlobalReadError
from pgkit.upstream.megatron.parallel_state import getters_reporting


@attrs.frozen
class GlobalRead:
    """One read of global parallel state.

    Attributes:
        name: The getter, such as `get_tensor_model_parallel_group`.
        filename: The caller's file.
        lineno: The caller's line.
        function: The caller's name.
    """

    name: str
    filename: str
    lineno: int
    function: str

    def __str__(self) -> str:
        return f"{self.name} in {self.function} ({self.filename}:{self.lineno})"


_watchers: list[Callable[[str, FrameType], None]] = []


@contextlib.contextmanager
def audit_globals(strict: bool = False) -> Iterator[list[GlobalRead]]:
    """Record each read of Megatron's global parallel state, on every thread.

    Reads that an active collection answers count too: they are why `activate()` is needed.

    ```python
    with pgkit.audit_globals() as reads:
        old_training_code()
    print(*sorted(set(map(str, reads))), sep="\\n")
    ```

    Args:
        strict: Raise `GlobalReadError` at the first read instead.
    """
    reads: list[GlobalRead] = []
    strict = as_flag("strict", strict)

    def note(name: str, caller: FrameType) -> None:
        reads.append(read := read_at(name, caller))
        if strict:
            raise GlobalReadError(
                f"Global parallel state was read: {read}. Pass the group instead."
            )

    with watching(note):
        yield reads


@contextlib.contextmanager
def watching(note: Callable[[str, FrameType], None]) -> Iterator[None]:
    """Call `note(getter, caller)` at each read."""
    with contextlib.nullcontext() if _watchers else getters_reporting(_note):
        _watchers.append(note)
        try:
            yield
        finally:
            _watchers.pop()


def read_at(name: str, caller: FrameType) -> GlobalRead:
    return GlobalRead(name, caller.f_code.co_filename, caller.f_lineno, caller.f_code.co_qualname)


def note_fallback(name: str) -> None:
    """Report that pgkit itself fell back to the globals, against the code that called pgkit."""
    if _watchers:
        frame = sys._getframe(1)  # noqa: SLF001
        while frame.f_back and (package_of(frame) == "pgkit" or frame.f_code.co_name == name):
            frame = frame.f_back
        _note(name, frame)


def package_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__")).partition(".")[0]


def _note(name: str, caller: FrameType) -> None:
    with contextlib.ExitStack() as notes:  # all hear of it, even if a strict one raises
        for note in _watchers:
            notes.callback(note, name, caller)
