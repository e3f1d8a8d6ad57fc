"""A model's files, in a folder or on the hub."""

import functools
import os
import re
import socket
from pathlib import Path
from typing import Any, Self

import attrs

from pgkit.collections.collective import Collective
from pgkit.errors import ConfigError
from pgkit.families.extra import extra
from pgkit.families.fields import CONFIG, is_present, read_json
from pgkit.families.hub import cached, download, is_offline
from pgkit.hf.errors import PretrainedError
from pgkit.hf.pickled import PICKLED, PICKLED_INDEX

STEP = "load a model"
SINGLE, INDEX = "model.safetensors", "model.safetensors.index.json"
ADAPTER_CONFIG, ADAPTER_FILE = "adapter_config.json", "adapter_model.safetensors"
VALUE_HEADS = ("value_head.safetensors", "value_head.bin")  # as LLaMA-Factory saves one
HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")

Stamps = dict[str, tuple[int, int]]  # each file's size, and the time of its last change


@attrs.frozen
class LenientFolder:
    """A model's folder, in which what transformers passes over is not refused.

    That is tensors that the model lacks, shards beside a single file, and a head's own file. An
    adapter in the folder is left to the caller.
    """

    path: str

    def __fspath__(self) -> str:
        return self.path


@attrs.define
class ModelFiles:
    """Its methods are collective.

    Attributes:
        downloader: For a hub model, the member that downloads for this rank's machine.
        lenient: Whether it is a `LenientFolder`.
    """

    collective: Collective
    name: str
    revision: str | None
    downloader: int | None = None
    _stamps: Stamps | None = None
    lenient: bool = False

    @classmethod
    def find(cls, name_or_path: Any, revision: str | None, collective: Collective) -> Self:
        if collective.step(STEP, lambda: _is_local(name_or_path), any):
            folder = os.path.expanduser(name_or_path)
            stamps = collective.run(STEP, lambda: stamps_in(folder))
            lenient = isinstance(name_or_path, LenientFolder)
            return cls(collective, folder, None, stamps=stamps, lenient=lenient)
        asked = {"the model's name": name_or_path, "revision": revision}
        collective.agree_on(STEP, asked)
        downloader = collective.scatter(STEP, _machine, lambda all_: list(map(all_.index, all_)))
        source = cls(collective, str(name_or_path), revision, downloader)
        # Every machine takes every file from one commit, even if the branch moves meanwhile.
        source.revision = source._download_on(0, CONFIG)[0].parent.name
        return source

    def file(self, name: str) -> Path | None:
        """The file's path, or `None` on all ranks if none has it.

        A rank that lacks what the others have fails when it opens the file.
        """
        if self.downloader is None:
            path = Path(self.name, name)
            return path if self.collective.step(STEP, lambda: is_present(path), any) else None
        paths = self._download_on(self.downloader, name)
        return paths.get(self.downloader) or next(iter(paths.values()), None)

    def required(self, name: str) -> Path:
        if path := self.file(name):
            return path
        raise PretrainedError(
            f"There is no {name} in {self.name}{self._where()}. Give a hub name, or a folder with "
            "the whole model."
        )

    def weight_files(self, named: object = None) -> list[Path]:
        """`named` is the config's `transformers_weights`: the file or index to take instead."""
        if named is not None:
            chosen = self.required(file_named(named))
            return self._shards(chosen) if chosen.suffix == ".json" else [chosen]
        single, index = self.file(SINGLE), self.file(INDEX)
        if index and (not single or self._index_counts(index)):
            return self._shards(index)
        if single:
            return [single]
        if self.downloader is None and (single := self.file(PICKLED)):
            return [single]
        if self.downloader is None and (index := self.file(PICKLED_INDEX)):
            return self._shards(index)
        raise PretrainedError(
            f"{self.name} has neither {SINGLE} nor {INDEX}{self._where()}. To convert weights "
            "in another format, load and save them with transformers."
        )

    def _index_counts(self, index: Path) -> bool:
        """Beside a single file. transformers leaves an index behind whose files are gone."""
        names = self._listed(index)
        if SINGLE in names:
            return True
        if not self.lenient and (shard := next(filter(self.file, names), None)):
            raise PretrainedError(
                f"{self.name} has two sets of weights: {SINGLE}, and those that {INDEX} lists, "
                f"such as {shard}. Remove the older set, or name the file or index to take as "
                "transformers_weights in the config."
            )
        return False

    def _listed(self, index: Path) -> list[str]:
        names = self.collective.run(STEP, lambda: files_listed(index))
        self.collective.agree_on(STEP, {"the index": names})
        return names

    def _shards(self, index: Path) -> list[Path]:
        return [self.required(name) for name in self._listed(index)]

    @property
    def spare(self) -> tuple[str, ...]:
        """For `Files.check`."""
        return ("",) if self.lenient else ()

    def require_unchanged(self) -> None:
        if self._stamps is not None:
            self.collective.run(STEP, functools.partial(require_unchanged, self.name, self._stamps))

    def _where(self) -> str:
        offline = self.downloader is not None and is_offline()
        return ", as far as the cache has it, and HF_HUB_OFFLINE is set" if offline else ""

    def _download_on(self, member: int, name: str) -> dict[int, Path]:
        """The file's path on each member that downloaded it."""
        downloads = self.collective.connect().rank() == member
        return self.collective.step(
            STEP,
            lambda: self._download(name) if downloads else None,
            lambda paths: {place: path for place, path in enumerate(paths) if path},
        )

    def _download(self, name: str) -> Path | None:
        # A cache that was filled with whole snapshots has no record of absent files. If it has
        # the weights, it lacks these because the model does.
        optional = name in (SINGLE, INDEX, ADAPTER_CONFIG, *VALUE_HEADS) and any(
            cached(self.name, weights, self.revision) for weights in (SINGLE, INDEX)
        )
        return download(self.name, name, self.revision, PretrainedError, optional=optional)


def file_named(named: object) -> str:
    suffixes = (".safetensors", ".safetensors.index.json")
    if not isinstance(named, str) or Path(named).name != named or not named.endswith(suffixes):
        raise ConfigError(
            f"transformers_weights={named!r} is not a safetensors file or index beside the config. "
            "Name one, or leave it out."
        )
    return named


def _is_local(name_or_path: object) -> bool:
    if not isinstance(name_or_path, str | os.PathLike) or name_or_path == "":
        raise ConfigError(f"{name_or_path!r} is not a model. Give a hub name or a folder.")
    named = isinstance(name_or_path, str) and HUB_NAME.fullmatch(name_or_path)
    return not named or os.path.exists(name_or_path)


def stamps_in(folder: str | Path) -> Stamps:
    patterns = (CONFIG, ADAPTER_CONFIG, "*.safetensors", "pytorch_model*.bin")
    files = [file for pattern in patterns for file in Path(folder).glob(pattern)]
    found = {file.name: file.stat() for file in files if file.exists()}
    return {name: (status.st_size, status.st_mtime_ns) for name, status in found.items()}


def require_unchanged(folder: str | Path, stamps: Stamps) -> None:
    """Files are read one by one, so a save to the folder meanwhile would mix two models."""
    if stamps != stamps_in(folder):
        raise PretrainedError(
            f"The model in {folder} changed while it was being loaded. Load it again, or give "
            "each save a folder of its own."
        )


def _machine() -> tuple[str, str]:
    return socket.gethostname(), extra("huggingface_hub.constants").HF_HUB_CACHE


def files_listed(index: Path) -> list[str]:
    weight_map = read_json(index).get("weight_map")
    names = list(weight_map.values()) if isinstance(weight_map, dict) else []
    if not names or not all(isinstance(name, str) and Path(name).name == name for name in names):
        raise PretrainedError(
            f"The weight_map of {index} does not list files beside it. Save the model again."
        )
    return sorted(set(names))
