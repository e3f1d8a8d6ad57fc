"""What goes wrong with checkpoints."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

from pgkit.errors import PgkitError


class CheckpointError(PgkitError, RuntimeError):
    """A checkpoint could not be saved, is damaged, or does not fit. Every member raises it."""


class NoCheckpointError(CheckpointError):
    """The directory holds no checkpoint, so a run may start afresh. Damage never raises this."""


def damaged(path: Path, how: str) -> CheckpointError:
    return CheckpointError(f"{path} {how}. Restore it from a copy, or load another iteration.")


@contextlib.contextmanager
def reading(path: Path) -> Iterator[None]:
    """Name `path` in whatever goes wrong. Parsers raise all kinds of errors on damaged bytes."""
    try:
        yield
    except (PgkitError, MemoryError):
        raise
    except FileNotFoundError as error:
        raise damaged(path, "is missing") from error
    except Exception as error:
        raise damaged(path, f"cannot be read ({type(error).__name__}: {error})") from error
