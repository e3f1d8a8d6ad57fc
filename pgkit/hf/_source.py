"""A model's files, in a folder or on the hub."""

import os
import re
import socket
from pathlib import Path
from typing import Any, Self

import attrs

from pgkit._errors import ConfigError
from pgkit.collections import ProcessGroupCollection
from pgkit.families.fields import read_json
from pgkit.hf._together import PretrainedError, exchange, extra, require_same, together

CONFIG, GENERATION_CONFIG = "config.json", "generation_config.json"
SINGLE, INDEX = "model.safetensors", "model.safetensors.index.json"
_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")


@attrs.define
class Source:
    """Its methods are collective.

    Attributes:
        downloader: For a hub model, the member that downloads for this rank's machine.
    """

    groups: ProcessGroupCollection
    name: str
    revision: str | None
    downloader: int | None = None
    _stamps: dict[str, tuple[int, int]] | None = None

    @classmethod
    def find(cls, name_or_path: Any, revision: str | None, groups: ProcessGroupCollection) -> Self:
        if any(exchange(groups, "Finding the model", lambda: _is_local(name_or_path))):
            folder = os.path.expanduser(name_or_path)
            stamps = together(groups, "Finding the model", lambda: _stamps_in(folder))
            return cls(groups, folder, None, stamps=stamps)
        asked = exchange(groups, "Finding the model", lambda: (name_or_path, revision, _machine()))
        require_same(groups, "the model's name or revision", [item[:2] for item in asked])
        source = cls(groups, str(name_or_path), revision, [m for *_, m in asked].index(_machine()))
        # Every machine takes every file from one commit, even if the branch moves meanwhile.
        commits = exchange(groups, "Downloading", lambda: source._download(CONFIG, 0, True))
        source.revision = next(path.parent.name for path in commits if path)
        return source

    def file(self, name: str) -> Path | None:
        """The file's path, or `None` on all ranks if none has it.

        A rank that lacks what the others have fails when it opens the file.
        """
        if self.downloader is None:
            path = Path(self.name, name)
            found = exchange(self.groups, f"Finding {path}", path.is_file)
            return path if any(found) else None
        own = self.downloader
        paths = exchange(self.groups, f"Downloading {name}", lambda: self._download(name, own))
        return paths[own] or next(filter(None, paths), None)

    def required(self, name: str) -> Path:
        if path := self.file(name):
            return path
        raise PretrainedError(
            f"There is no {name} in {self.name}. Give a hub name, or a folder with the whole model."
        )

    def weight_files(self) -> list[Path]:
        if single := self.file(SINGLE):
            return [single]
        index = self.file(INDEX)
        if index is None:
            raise PretrainedError(
                f"{self.name} has neither {SINGLE} nor {INDEX}. To convert weights in another "
                "format, load and save them with transformers."
            )
        names = exchange(self.groups, f"Reading {index}", lambda: _files_listed(index))
        require_same(self.groups, f"the content of {INDEX}", names)
        return [self.required(name) for name in names[0]]

    def require_unchanged(self) -> None:
        """Files are read one by one, so a save to the folder meanwhile would mix two models."""

        def compare() -> None:
            if self._stamps is not None and self._stamps != _stamps_in(self.name):
                raise PretrainedError(
                    f"The model in {self.name} changed while it was being loaded. Load it again, "
                    "or give each save a folder of its own."
                )

        together(self.groups, f"Loading {self.name}", compare)

    def _download(self, name: str, member: int, required: bool = False) -> Path | None:
        if self.groups._side_group("hf").rank() != member:
            return None
        hub, errors = extra("huggingface_hub"), extra("huggingface_hub.errors")
        try:
            return Path(hub.hf_hub_download(self.name, name, revision=self.revision))
        except Exception as error:
            if isinstance(error, errors.EntryNotFoundError) and not required:
                return None
            raise PretrainedError(
                f"{self.name!r} is not a folder, and the hub did not give its {name}. Check the "
                f"name, the revision and your access. {type(error).__name__}: {error}"
            ) from error


def _is_local(name_or_path: object) -> bool:
    if not isinstance(name_or_path, str | os.PathLike) or name_or_path == "":
        raise ConfigError(f"{name_or_path!r} is not a model. Give a hub name or a folder.")
    named = isinstance(name_or_path, str) and _HUB_NAME.fullmatch(name_or_path)
    return not named or os.path.exists(name_or_path)


def _stamps_in(folder: str) -> dict[str, tuple[int, int]]:
    files = [*Path(folder).glob(CONFIG), *Path(folder).glob("*.safetensors")]
    found = {file.name: file.stat() for file in files if file.exists()}
    return {name: (status.st_size, status.st_mtime_ns) for name, status in found.items()}


def _machine() -> tuple[str, str]:
    return socket.gethostname(), extra("huggingface_hub.constants").HF_HUB_CACHE


def _files_listed(index: Path) -> list[str]:
    weight_map = read_json(index).get("weight_map")
    names = list(weight_map.values()) if isinstance(weight_map, dict) else []
    if not names or not all(isinstance(name, str) and Path(name).name == name for name in names):
        raise PretrainedError(
            f"The weight_map of {index} does not list files beside it. Save the model again."
        )
    return sorted(set(names))
