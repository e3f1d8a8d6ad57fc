"""The Hugging Face model that a run started from: its weights, and its tokenizer's files."""

import filecmp
import os
from pathlib import Path

from pgkit.arguments import Json
from pgkit.checkpoint.origin import StoredOrigin
from pgkit.errors import ConfigError
from pgkit.families.extra import extra
from pgkit.families.fields import CONFIG
from pgkit.families.hub import cached
from pgkit.hf.errors import PretrainedError
from pgkit.hf.files import TensorHeader, read_headers
from pgkit.hf.source import HUB_NAME, INDEX, SINGLE, file_named, files_listed

_TOKENIZER = (
    *("tokenizer*.json", "tokenizer.model*", "tokenization_*.py", "tiktoken.model", "tekken.json"),
    *("special_tokens_map.json", "added_tokens.json", "vocab.json", "merges.txt"),
    *("chat_template.jinja", "chat_template.json"),
)


def named_base(name: str, *, with_weights: bool) -> Path:
    """The folder of a model that the user names. A hub model is downloaded."""
    folder = Path(name).expanduser()
    if HUB_NAME.fullmatch(name) and not os.path.exists(name):
        wanted = ["*.json", *_TOKENIZER, *(["model*.safetensors"] if with_weights else [])]
        download = extra("huggingface_hub").snapshot_download
        try:
            folder = Path(download(name, allow_patterns=wanted))
        except Exception as error:
            raise PretrainedError(
                f"--base {name} is not a folder, and the hub did not give it. Check the name and "
                f"your access. {type(error).__name__}: {error}"
            ) from error
    if not (folder / CONFIG).is_file():
        raise ConfigError(f"--base {name} has no {CONFIG}. Give a model's folder, or a hub name.")
    return folder


def recorded_base(origin: StoredOrigin) -> Path | None:
    """Its folder, if it is still where it was, or in the hub's cache. Nothing is downloaded."""
    if origin.folder:
        return Path(origin.folder) if Path(origin.folder, CONFIG).is_file() else None
    if origin.source and HUB_NAME.fullmatch(origin.source):
        try:
            config = cached(origin.source, CONFIG, None)
        except ValueError:  # not the form of a hub name
            return None
        return config.parent if config else None
    return None


def headers_in(folder: Path, config: Json) -> dict[str, TensorHeader]:
    """They are empty if the folder has no weights."""
    named = config.get("transformers_weights")
    for name in (SINGLE, INDEX) if named is None else (file_named(named),):
        if (file := folder / name).exists():
            names = files_listed(file) if file.suffix == ".json" else [name]
            return read_headers([folder / each for each in names])
    return {}


def tokenizer_in(folder: Path) -> list[Path]:
    return sorted({file for pattern in _TOKENIZER for file in folder.glob(pattern)})


def has_other_tokenizer(base: Path, folder: Path) -> bool:
    own = [file.name for file in tokenizer_in(folder)]
    same, *_ = filecmp.cmpfiles(base, folder, own, shallow=False)
    return bool(tokenizer_in(base)) and same != own


def tokenizer_to_copy(base: Path, folder: Path) -> list[Path]:
    """The files that `folder` lacks. There are none if it has another tokenizer."""
    if has_other_tokenizer(base, folder):
        return []
    return [file for file in tokenizer_in(base) if not (folder / file.name).exists()]
