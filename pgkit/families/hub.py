"""A config's generation config, and what the hub's client knows of a file that it lacks."""

import contextlib
import logging
import os
from pathlib import Path
from typing import Literal

from pgkit.errors import ConfigError
from pgkit.families.fields import CONFIG, is_present, read_json

GENERATION_CONFIG = "generation_config.json"
_log = logging.getLogger("pgkit.hf")


def generation_config_of(config: object) -> dict[str, object] | None:
    """The one beside a config.json, or in the folder or hub model that a config object is from."""
    file = None
    if isinstance(config, str | os.PathLike):
        path = Path(config).expanduser()
        folder = path.parent if path.name == CONFIG and path.is_file() else path
        file = folder / GENERATION_CONFIG
    elif hasattr(config, "to_json_string") and (origin := getattr(config, "name_or_path", "")):
        if os.path.exists(origin):
            return generation_config_of(origin)
        file = _from_hub(origin, getattr(config, "_commit_hash", None))
    return read_json(file) if file and is_present(file) else None


def _from_hub(repository: str, commit: str | None) -> Path | None:
    from huggingface_hub import hf_hub_download

    config = None
    with contextlib.suppress(ValueError):  # not the form of a hub name
        config = cached(repository, CONFIG, commit)
    if not config:  # so it did not come from the hub
        return None
    commit = config.parent.name
    if (known := cached(repository, GENERATION_CONFIG, commit)) is not None:
        return known or None
    try:
        return Path(hf_hub_download(repository, GENERATION_CONFIG, revision=commit))
    except Exception as error:
        if is_reported_absent(error):
            return None
        if is_offline():
            warn_of_uncached(repository)
            return None
        raise ConfigError(
            f"The hub did not give {GENERATION_CONFIG} of {repository}, nor say that there is "
            "none. Try again, or set HF_HUB_OFFLINE=1 to use only what is in the cache. "
            f"{error.__cause__ or error}"
        ) from error


def warn_of_uncached(repository: str) -> None:
    _log.warning(
        "HF_HUB_OFFLINE is set and the cache has no %s of %s, so an export will have none. "
        "Load the model once online to fetch it.",
        *(GENERATION_CONFIG, repository),
    )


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
