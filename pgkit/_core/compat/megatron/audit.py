"""See who reads Megatron's global parallel state."""

import contextlib
import inspect
import sys
from collections.abc import Callable, Iterator
from types import FrameType, FunctionType
from typing import Any

import attrs
from megatron.core import parallel_state as mpu

from pgkit._core.arguments import as_flag
from pgkit._core.compat.bindings import Bindings
from pgkit._errors import GlobalReadError
from pgkit._pickled import pickled_as


@pickled_as("pgkit.mcore.audit")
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


_audits: list[tuple[list[GlobalRead], bool]] = []
_PREFIXES = ("get_", "is_pipeline_", "is_rank_", "has_")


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
    with contextlib.nullcontext() if _audits else _getters_reporting():
        _audits.append((reads, as_flag("strict", strict)))
        try:
            yield reads
        finally:
            _audits.pop()


def note_fallback(name: str) -> None:
    """Report that pgkit itself fell back to the globals, against the code that called pgkit."""
    if _audits:
        frame = sys._getframe(1)
        while frame.f_back and _module_of(frame).partition(".")[0] == "pgkit":
            frame = frame.f_back
        _note(name, frame)


def _module_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))


def _note(name: str, caller: FrameType) -> None:
    read = GlobalRead(name, caller.f_code.co_filename, caller.f_lineno, caller.f_code.co_qualname)
    for reads, _ in _audits:
        reads.append(read)
    if any(strict for _, strict in _audits):
        raise GlobalReadError(f"Global parallel state was read: {read}. Pass the group instead.")


def _relay(*args: Any, **kwargs: Any) -> Any:
    # This body runs in place of a getter's, so its globals are those of Megatron's module.
    return globals()["_pgkit_report"](*args, **kwargs)


@contextlib.contextmanager
def _getters_reporting() -> Iterator[None]:
    """Swap each getter's code, which also reaches callers that imported it by name."""
    getters: dict[str, FunctionType] = {}
    for name, value in vars(mpu).items():
        if name.startswith(_PREFIXES) and name != "get_nccl_options":
            getter = inspect.unwrap(value)
            if isinstance(getter, FunctionType) and getter.__globals__ is vars(mpu):
                getters[name] = getter
    originals: dict[str, Callable[..., Any]] = {}
    for name, getter in getters.items():
        original = FunctionType(getter.__code__, vars(mpu), name, getter.__defaults__)
        original.__kwdefaults__ = getter.__kwdefaults__
        originals[name] = original

    def report(*args: Any, **kwargs: Any) -> Any:
        name, caller = sys._getframe(1).f_code.co_name, sys._getframe(2)
        while caller.f_back and caller.f_code is getattr(vars(mpu)[name], "__code__", None):
            caller = caller.f_back  # a decorator's wrapper
        if caller.f_globals is not vars(mpu):
            _note(name, caller)
        return originals[name](*args, **kwargs)

    with Bindings((mpu, {"_pgkit_report": report})):
        for name, getter in getters.items():
            getter.__code__ = _relay.__code__.replace(co_name=name)
        try:
            yield
        finally:
            for name, getter in getters.items():
                getter.__code__ = originals[name].__code__
