"""The generation config that belongs with a Hugging Face config."""

import contextlib
import logging
import os
from pathlib import Path
from typing import Any

from pgkit._core.families.fields import CONFIG, is_present, read_json
from pgkit._core.families.hub import cached, is_reported_absent

GENERATION_CONFIG = "generation_config.json"
_log = logging.getLogger("pgkit.hf")


def generation_config_of(config: Any) -> dict[str, Any] | None:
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
        # Each rank asks for itself, so an error here would leave the others waiting.
        if not is_reported_absent(error):
            _log.warning(
                "The hub did not give %s of %s, so save_pretrained will write none. Download it, "
                "or pass a folder that has it as the config. %s",
                *(GENERATION_CONFIG, repository, error.__cause__ or error),
            )
        return None
