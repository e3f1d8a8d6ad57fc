"""The files of a model's processor, which an export takes along."""

import uuid
from collections.abc import Mapping
from pathlib import Path

_TOKENIZER = (
    *("tokenizer.json", "tokenizer_config.json", "tokenizer.model", "vocab.json", "merges.txt"),
    *("special_tokens_map.json", "added_tokens.json", "chat_template.jinja", "chat_template.json"),
)
_PIXELS = ("processor_config.json", "preprocessor_config.json", "video_preprocessor_config.json")
PROCESSOR_FILES = (*_TOKENIZER, *_PIXELS)


def processor_in(folder: Path) -> dict[str, bytes]:
    files = (folder / name for name in PROCESSOR_FILES)
    return {file.name: file.read_bytes() for file in files if file.exists()}


def add_processor(folder: Path, files: Mapping[str, bytes]) -> None:
    """A folder that has another tokenizer, or other settings for pixels, keeps those unmixed."""
    present = processor_in(folder)
    for names in (_TOKENIZER, _PIXELS):
        if all(present[name] == files.get(name) for name in names if name in present):
            for name in (name for name in names if name in files and name not in present):
                draft = folder / f".saving-{uuid.uuid4().hex}"
                draft.write_bytes(files[name])
                draft.replace(folder / name)
