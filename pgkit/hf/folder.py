"""Put an export's files in a folder, in place of the model that is there. One rank does it."""

import contextlib
import json
import re
import shutil
import tempfile
import zlib
from collections.abc import Iterator, Mapping
from pathlib import Path

import attrs

from pgkit.checkpoint.storage.staging import locked, sync
from pgkit.errors import ConfigError, listed
from pgkit.families.fields import CONFIG, is_present, read_json
from pgkit.families.hub import GENERATION_CONFIG
from pgkit.hf.errors import PretrainedError
from pgkit.hf.files import is_derived, opened, read_headers
from pgkit.hf.source import ADAPTER_CONFIG, ADAPTER_FILE, INDEX, VALUE_HEADS, files_listed

_DOCUMENTS = "pgkit_documents"  # in a weight file's header: the JSON files written with it
_SAFETENSORS = re.compile(r"model((\.safetensors)?-\d+-of-\d+)?\.safetensors")
# A model's files that pgkit never writes, and that transformers or an engine would read.
_OTHER_FORMS = re.compile(
    r"(pytorch|tf|flax)_model([.-].*)?\.(bin|h5|msgpack)(\.index\.json)?"
    r"|consolidated([.-].*)?\.(safetensors|pth)"
    r"|adapter_model\.bin"
    r"|(hf_quant|quant|quantize)_config\.json"
)


@attrs.frozen(eq=False)
class ExportFolder:
    """A folder, and the model that is to be saved in it.

    Attributes:
        documents: The content of each JSON file, by its name.
        shapes: Of each tensor that the new model stands for, by every name that it may have.
        is_source: Whether the model was loaded from this folder.
    """

    path: Path
    documents: Mapping[str, object]
    shapes: Mapping[str, tuple[int, ...]]
    is_source: bool

    @property
    def config(self) -> str:
        return CONFIG if CONFIG in self.documents else ADAPTER_CONFIG

    @property
    def metadata(self) -> dict[str, str]:
        """For each weight file. It shows a later save which files pgkit wrote."""
        checksums = {name: zlib.crc32(self._text(name)) for name in self.documents}
        return {"format": "pt", _DOCUMENTS: json.dumps(checksums, sort_keys=True)}

    @contextlib.contextmanager
    def staging(self) -> Iterator[Path]:
        """A subfolder with the JSON files, for `publish`. It first refuses what that would."""
        self.path.mkdir(parents=True, exist_ok=True)
        with locked(self.path):
            self._earlier_files()
        with tempfile.TemporaryDirectory(prefix=".saving-", dir=self.path) as staging:
            for name in self.documents:
                Path(staging, name).write_bytes(self._text(name))
            yield Path(staging)

    def publish(self, staging: Path) -> None:
        """The config goes first and comes last, so that a mix of two models never loads."""
        new = sorted(staging.iterdir(), key=lambda file: file.name == self.config)
        for file in new:
            sync(file)
        with locked(self.path):
            old = sorted(self._earlier_files(), key=lambda file: file.name != self.config)
            # Out of the clean-up's reach, so that neither model is lost whatever happens.
            saved = staging.rename(self.path / staging.name.replace(".saving-", "saved-"))
            aside = self.path / staging.name.replace(".saving-", "replaced-")
            moves = [(file, aside / file.name) for file in old]
            moves += [(saved / file.name, self.path / file.name) for file in new]
            try:
                aside.mkdir()
                _move_all_or_none(moves)
            except OSError as error:
                with contextlib.suppress(OSError):
                    aside.rmdir()  # unless the earlier model could not be put back
                raise PretrainedError(
                    f"Cannot replace the model in {self.path}: {error}. The new one is in {saved}."
                ) from error
            sync(self.path)
        saved.rmdir()
        shutil.rmtree(aside)

    def _text(self, name: str) -> bytes:
        return (json.dumps(self.documents[name], indent=2) + "\n").encode()

    def _earlier_files(self) -> set[Path]:
        """Those of the model in the folder. It refuses if the new one cannot take their place."""
        names = {file.name for file in self.path.iterdir()}
        others = [name for name in names if _OTHER_FORMS.fullmatch(name) or name in VALUE_HEADS]
        if others:
            raise self._refusal(f"{listed(sorted(others), 3)}, which would stay beside this model")
        weights = self._model_weights(names)
        if self.config == ADAPTER_CONFIG:
            if weights:
                raise self._refusal("a model, which this adapter would change for all who load it")
            weights, documents = names & {ADAPTER_FILE}, names & {ADAPTER_CONFIG}
        elif names & {ADAPTER_CONFIG, ADAPTER_FILE}:
            raise self._refusal("an adapter, which transformers would load on top of this model")
        else:
            documents = names & {CONFIG, INDEX}
        written: dict[str, int] = {}
        for name in sorted(weights):
            written |= self._check_weights(self.path / name)
        if GENERATION_CONFIG in names and self._ends_generation_config(written, bool(documents)):
            documents.add(GENERATION_CONFIG)
        return {self.path / name for name in weights | documents}

    def _model_weights(self, names: set[str]) -> set[str]:
        found = set(filter(_SAFETENSORS.fullmatch, names))
        indexes = {INDEX}
        if CONFIG in names:
            config = read_json(self.path / CONFIG)
            if "model_type" not in config and self.config == CONFIG:
                raise self._refusal(f"a {CONFIG} that is no model's")
            named = str(config.get("transformers_weights"))
            (indexes if named.endswith(".json") else found).add(named)
        for index in indexes & names:
            found.update(files_listed(self.path / index))
        return found & names

    def _check_weights(self, file: Path) -> dict[str, int]:
        """Gives the checksums of the JSON files that pgkit wrote with it, if pgkit wrote it."""
        try:
            with opened(file) as content:
                metadata = content.metadata() or {}
        except PretrainedError as error:
            raise self._refusal(f"{file.name}, which cannot be read") from error
        written: dict[str, int] = json.loads(metadata.get(_DOCUMENTS, "{}"))
        if self.is_source or not written:
            headers = read_headers([file]).items()
            lost = [each.name for key, each in headers if not self._replaces(key, each.shape)]
            if lost:
                raise self._refusal(f"{listed(lost, 3)}, which this model cannot replace")
        return written

    def _replaces(self, name: str, shape: tuple[int, ...]) -> bool:
        values = re.sub(r"_(scale_inv|scales|blocks)$", "", name)  # a part of a quantised tensor
        quantised = values != name and values in self.shapes
        return quantised or self.shapes.get(name) == shape or is_derived(name)

    def _ends_generation_config(self, written: Mapping[str, int], has_model: bool) -> bool:
        """Whether the folder's own goes. One that the user put there for this model stays."""
        file = self.path / GENERATION_CONFIG
        if written.get(GENERATION_CONFIG) == zlib.crc32(file.read_bytes()):
            return True
        if GENERATION_CONFIG in self.documents:
            was_edited = GENERATION_CONFIG in written and not self.is_source
            if was_edited and read_json(file) != json.loads(self._text(GENERATION_CONFIG)):
                raise ConfigError(
                    f"{file} was edited after it was exported, and this save would undo that. "
                    "Pass its content as generation_config=, remove it, or give another folder."
                )
            return True
        if has_model and written.get(self.config) != zlib.crc32(self._text(self.config)):
            raise ConfigError(
                f"{self.path} holds the {GENERATION_CONFIG} of another model, and this one has "
                "none. Pass generation_config=, remove that file, or give another folder."
            )
        return False

    def _refusal(self, what: str) -> ConfigError:
        return ConfigError(f"{self.path} holds {what}. Give another folder, or move that away.")


def _move_all_or_none(moves: list[tuple[Path, Path]]) -> None:
    with contextlib.ExitStack() as undo:
        for source, target in moves:
            if is_present(target):
                raise FileExistsError(f"{target} is in the way")
            source.rename(target)
            undo.callback(target.rename, source)
        undo.pop_all()
