"""Download one file from the hub, and find the generation config that goes with a config."""

import contextlib
import logging
import os
from pathlib import Path
from typing import Literal

from pgkit.errors import ConfigError
from pgkit.families.fields import CONFIG, is_present, read_json

GENERATION_CONFIG = "generation_config.json"
_UNCACHED = (
    "HF_HUB_OFFLINE is set and the cache has no %s of %s, so an export will have none. "
    "Load the model once online to fetch it."
)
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
    config = None
    with contextlib.suppress(ValueError):  # not the form of a hub name
        config = cached(repository, CONFIG, commit)
    # Without a config in the cache, it did not come from the hub.
    if not config or cached(repository, GENERATION_CONFIG, config.parent.name) is False:
        return None
    return download(repository, GENERATION_CONFIG, config.parent.name, ConfigError)


def download(
    repository: str,
    name: str,
    revision: str | None,
    failure: type[Exception],
    *,
    optional: bool = False,
) -> Path | None:
    """The file's path, or `None` if the model has no such file. An outage raises `failure`.

    A file that cannot be fetched counts as absent if it is `optional`, or HF_HUB_OFFLINE is set.
    `snapshot_download` would not do: in an outage it gives whatever part the cache has.
    """
    from huggingface_hub import hf_hub_download

    try:
        return Path(hf_hub_download(repository, name, revision=revision))
    except Exception as error:
        if name == CONFIG:
            advice = (
                f"{repository!r} is not a folder, and the hub did not give its {name}. Check the "
                "name, the revision and your access."
            )
        elif optional or _is_reported_absent(error) or cached(repository, name, revision) is False:
            return None
        elif is_offline():
            if name == GENERATION_CONFIG:
                _log.warning(_UNCACHED, name, repository)
            return None
        else:
            advice = (
                f"The hub did not give {name} of {repository}, nor say that there is none. "
                "Check the connection and your access, and try again; or set HF_HUB_OFFLINE=1 to "
                "use only what is in the cache."
            )
        cause = error.__cause__ or error  # the client reports an outage as a miss in its cache
        said = "" if cause is error else f"{type(error).__name__}, from "
        raise failure(f"{advice} {said}{type(cause).__name__}: {cause}") from error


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


def _is_reported_absent(error: Exception) -> bool:
    """Whether the hub answered that there is no such file.

    The client's `LocalEntryNotFoundError` is an `EntryNotFoundError` too, but stands for any
    failure to ask. A mirror's plain 404 also arrives as one.
    """
    from huggingface_hub.errors import EntryNotFoundError, LocalEntryNotFoundError

    if not isinstance(error, LocalEntryNotFoundError):
        return isinstance(error, EntryNotFoundError)
    response = getattr(error.__cause__, "response", None)
    return response is not None and bool(response.status_code == 404)
