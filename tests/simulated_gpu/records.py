"""Counts of what would cost time or memory on a GPU, by the line that caused it."""

import collections
import contextlib
import sys
from pathlib import Path

import torch

from tests.simulated_gpu.compiled import WaitListener, native

_TORCH, _HERE = str(Path(torch.__file__).parent), Path(__file__).parent
_wait_counters, _kernel_counters = [], []


@contextlib.contextmanager
def host_waits():
    """Counts each time that any thread waits for a device, by `("file:line", reason)`."""
    native().listen_to_waits(_listener)
    try:
        with _counting(_wait_counters) as counter:
            yield counter
    finally:
        if not _wait_counters:
            native().listen_to_waits(WaitListener())


def attention_kernels():
    """Counts the attention kernels that a GPU would have taken, by `("file:line", kernel)`.

    A kernel is "flash", "efficient", "varlen" or "math". The last keeps all scores.
    """
    return _counting(_kernel_counters)


def note_wait(reason):
    _note(_wait_counters, reason)


def note_kernel(kernel):
    _note(_kernel_counters, kernel)


_listener = WaitListener(lambda reason: note_wait(reason.decode()))


@contextlib.contextmanager
def _counting(counters):
    counters.append(collections.Counter())
    try:
        yield counters[-1]
    finally:
        counters.pop()


def _note(counters, what):
    for counter in counters:
        counter[_calling_line(), what] += 1


def _calling_line():
    """The innermost line outside torch and the simulation. Autograd's own threads have none."""
    frame = sys._getframe()
    while frame:
        path = Path(frame.f_code.co_filename)
        is_simulation = path.parent == _HERE and not path.name.startswith("test_")
        if not (is_simulation or path.is_relative_to(_TORCH) or path.name == "contextlib.py"):
            return f"{_shortened(path)}:{frame.f_lineno}"
        frame = frame.f_back
    return "backward"


def _shortened(path):
    roots = [root for root in (_HERE.parents[1], *sys.path) if root and path.is_relative_to(root)]
    return min((str(path.relative_to(root)) for root in roots), key=len, default=str(path))
