"""What the hub's client knows of a file that it did not deliver. It needs `huggingface_hub`."""

from pathlib import Path
from typing import Literal


def cached(repository: str, name: str, revision: str | None) -> Path | Literal[False] | None:
    """The file in the cache; `False` if the hub once said that there is none; else `None`."""
    from huggingface_hub import try_to_load_from_cache

    found = try_to_load_from_cache(repository, name, revision=revision)
    if isinstance(found, str):
        return Path(found)
    return None if found is None else False


def is_offline() -> bool:
    from huggingface_hub import constants

    return bool(constants.HF_HUB_OFFLINE)


def is_reported_absent(error: Exception) -> bool:
    """Whether the hub answered that there is no such file.

    The client's `LocalEntryNotFoundError` is an `EntryNotFoundError` too, but stands for any
    failure to ask. A mirror's plain 404 also arrives as one.
    """
    from huggingface_hub.errors import EntryNotFoundError, LocalEntryNotFoundError

    if not isinstance(error, LocalEntryNotFoundError):
        return isinstance(error, EntryNotFoundError)
    response = getattr(error.__cause__, "response", None)
    return response is not None and bool(response.status_code == 404)
