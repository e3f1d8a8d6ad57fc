"""Saves that go on while training does."""

import contextlib
import logging
import os
import threading
from collections.abc import Callable
from pathlib import Path

from pgkit.arguments import as_directory
from pgkit.checkpoint.groups import CallGroups
from pgkit.checkpoint.storage.errors import CheckpointError
from pgkit.collections import ProcessGroupCollection
from pgkit.collections.collection import state_of
from pgkit.errors import ConfigError

_ABORT_WAIT_SECONDS = 1.0
_log = logging.getLogger("pgkit.checkpoint")
_unfinished: list["BackgroundSave"] = []


class _TimedOutError(CheckpointError, TimeoutError):
    pass


class SaveHandle:
    """What `save_checkpoint` returns. With `async_save=True`, the save may still be going on.

    A failure is raised by `wait`. If that is never called, the next save or load with the same
    collection or directory raises it, or else `close()` does.

    Attributes:
        path: The folder that the checkpoint will have once it is whole.
    """

    def __init__(self, path: Path, save: "BackgroundSave | None" = None) -> None:
        self.path, self._save = path, save

    def done(self) -> bool:
        """Whether the save has ended, well or badly. It does not block."""
        return self._save is None or not self._save.is_alive()

    def wait(self, timeout: float | None = None) -> Path:
        """Block until the checkpoint is whole and synced, and return its folder.

        Args:
            timeout: Seconds. When they pass the save goes on, and you may wait again.

        Raises:
            CheckpointError: The save failed on some rank. If only the timeout passed, the error is
                also a `TimeoutError`.
        """
        if self._save:
            self._save.wait(timeout)
        return self.path


class BackgroundSave(threading.Thread):
    """Not a daemon, so a script that ends still finishes its checkpoint."""

    def __init__(
        self, path: Path, call: CallGroups, write: Callable[[threading.Event], None]
    ) -> None:
        super().__init__(target=self._work, args=[write], name="pgkit-checkpoint", daemon=False)
        self.path, self.call, self._closers = path, call, state_of(call.groups).closers
        self._cancelled = threading.Event()
        self._error: Exception | None = None
        self.start()
        _unfinished.append(self)
        self._closers.append(self._close)

    def wait(self, timeout: float | None = None) -> None:
        self.join(timeout)
        if self.is_alive():
            raise _TimedOutError(f"{self.path} is still being saved after {timeout} s.")
        if self._close in self._closers:
            self._closers.remove(self._close)
        if self in _unfinished:
            _unfinished.remove(self)
            self.call.close()
        if self._error:
            raise self._error

    def _close(self, abort: bool) -> None:
        if abort:
            _unfinished.remove(self)
            self._cancelled.set()
            self.join(_ABORT_WAIT_SECONDS)
        else:
            self.wait()

    def _work(self, write: Callable[[threading.Event], None]) -> None:
        try:
            write(self._cancelled)
        except Exception as error:
            _log.error("The background save of %s failed: %s", self.path, str(error))
            # Its traceback would keep the host copy and the group's sockets alive.
            error.__cause__ = error.__context__ = None
            self._error = error.with_traceback(None)


def finish_earlier_saves(groups: ProcessGroupCollection, directory: object) -> Exception | None:
    """Wait for the saves that a new call would cross, and give a failure that nobody has seen."""
    failure = None
    path = None
    with contextlib.suppress(ConfigError):  # the caller refuses it, on every rank
        path = os.path.realpath(as_directory(directory))
    for save in list(_unfinished):
        places = [os.path.realpath(place) for place in (save.path, save.path.parent)]
        if save.call.groups is groups or path in places:
            try:
                save.wait()
            except Exception as error:
                failure = CheckpointError(f"The background save of {save.path} failed: {error}")
    return failure
