"""Saves that go on while training does."""

import contextlib
import logging
import os
import threading
import weakref
from collections.abc import Callable
from pathlib import Path

from pgkit._core.arguments import as_directory
from pgkit._core.groups.collection import state_of
from pgkit._core.storage.errors import CheckpointError
from pgkit._errors import ConfigError
from pgkit.checkpoint._groups import CallGroups
from pgkit.collections import ProcessGroupCollection

_ABORT_WAIT_SECONDS = 1.0
_log = logging.getLogger("pgkit.checkpoint")
_unfinished: dict["SaveHandle", CallGroups] = {}
_watched: "weakref.WeakSet[ProcessGroupCollection]" = weakref.WeakSet()


class _TimedOutError(CheckpointError, TimeoutError):
    pass


class SaveHandle:
    """What `save_checkpoint` returns. With `async_save=True`, the save may still be going on.

    A failure is raised by `wait`. If that is never called, the next save or load with the same
    collection or directory raises it, or else `close()` does.

    Attributes:
        path: The folder that the checkpoint will have once it is whole.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self._thread: threading.Thread | None = None
        self._cancelled = threading.Event()
        self._error: Exception | None = None

    def _start(self, call: CallGroups, run: Callable[[threading.Event], None]) -> None:
        # Not a daemon, so a script that ends still finishes its checkpoint.
        self._thread = threading.Thread(
            target=self._work, args=(run,), name="pgkit-checkpoint", daemon=False
        )
        self._thread.start()
        _unfinished[self] = call
        if (groups := call.groups) not in _watched:
            _watched.add(groups)
            reference = weakref.ref(groups)
            state_of(groups).closers.append(lambda abort: _close(reference(), abort))

    def done(self) -> bool:
        """Whether the save has ended, well or badly. It does not block."""
        return self._thread is None or not self._thread.is_alive()

    def wait(self, timeout: float | None = None) -> Path:
        """Block until the checkpoint is whole and synced, and return its folder.

        Args:
            timeout: Seconds. When they pass the save goes on, and you may wait again.

        Raises:
            CheckpointError: The save failed on some rank. If only the timeout passed, the error is
                also a `TimeoutError`.
        """
        if not self._ends_within(timeout):
            raise _TimedOutError(f"{self.path} is still being saved after {timeout} s.")
        if call := _unfinished.pop(self, None):
            call.release()
        if self._error:
            raise self._error
        return self.path

    def _ends_within(self, timeout: float | None) -> bool:
        if self._thread:
            self._thread.join(timeout)
        return self.done()

    def _work(self, run: Callable[[threading.Event], None]) -> None:
        try:
            run(self._cancelled)
        except Exception as error:
            _log.error("The background save of %s failed: %s", self.path, str(error))
            # Its traceback would keep the host copy and the group's sockets alive.
            error.__cause__ = error.__context__ = None
            self._error = error.with_traceback(None)


def finish_earlier_saves(groups: ProcessGroupCollection, directory: object) -> None:
    """Wait for the saves that a new call would cross, and raise a failure that nobody has seen."""
    failure = None
    path = None
    with contextlib.suppress(ConfigError):  # the caller refuses it, on every rank
        path = os.path.realpath(as_directory(directory))
    for handle, call in list(_unfinished.items()):
        places = [os.path.realpath(place) for place in (handle.path, handle.path.parent)]
        if call.groups is groups or path in places:
            try:
                handle.wait()
            except Exception as error:
                failure = CheckpointError(f"The background save of {handle.path} failed: {error}")
    if failure:
        raise failure


def _close(groups: ProcessGroupCollection | None, abort: bool) -> None:
    for handle in [handle for handle, call in _unfinished.items() if call.groups is groups]:
        if abort:
            del _unfinished[handle]
            handle._cancelled.set()
            handle._ends_within(_ABORT_WAIT_SECONDS)
        else:
            handle.wait()
