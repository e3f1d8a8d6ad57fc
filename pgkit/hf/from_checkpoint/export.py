"""Check that a checkpoint, its model and a folder fit together, and write the files."""

import json
import shutil
import struct
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import attrs
import torch

from pgkit.arguments import as_count, as_directory
from pgkit.checkpoint.origin import StoredOrigin
from pgkit.checkpoint.stock.folders import global_step, locate_in_verl, pretrained_folder
from pgkit.checkpoint.storage.directory import checkpoints_in, is_checkpoint, locate
from pgkit.checkpoint.storage.errors import CheckpointError
from pgkit.checkpoint.storage.keys import ADAPTER_ITEM, LEFT_OUT_ITEM, VOCABULARY_ITEM
from pgkit.checkpoint.storage.reader import CheckingReader
from pgkit.checkpoint.storage.writer import bytes_of
from pgkit.errors import ConfigError, PgkitError, listed
from pgkit.families.extra import extra
from pgkit.families.peft_targets import adapter_weights
from pgkit.families.table import EMBEDDING, OUTPUT
from pgkit.families.weights import Address, Weight
from pgkit.families.writing import PART_OF
from pgkit.hf.errors import PretrainedError
from pgkit.hf.file_plan import FilePlan
from pgkit.hf.files import DTYPES, Files, scale_block
from pgkit.hf.folder import ExportFolder
from pgkit.hf.from_checkpoint.arguments import require_same_arguments
from pgkit.hf.from_checkpoint.assembly import Assembly, adapters_by_address, left_out_by_address
from pgkit.hf.from_checkpoint.base import (
    has_other_tokenizer,
    headers_in,
    named_base,
    recorded_base,
    tokenizer_in,
    tokenizer_to_copy,
)
from pgkit.hf.from_checkpoint.origin import origin_in, predictions_in
from pgkit.hf.from_checkpoint.stored import StoredWeights
from pgkit.hf.pretrained import Pretrained
from pgkit.hf.progress import progress_bar
from pgkit.hf.vision.processor import add_processor, processor_in
from pgkit.hf.vision.weights import TOWER, with_tower
from pgkit.models.lora import Lora
from pgkit.training.config_reading import declared_dtype
from pgkit.upstream.megatron.converted import Origin

_OTHER_CONFIG = "Give the config that the model was built from, with --config"


class Exported(NamedTuple):
    """The checkpoint's folder, and what the user should know about the files."""

    checkpoint: Path
    is_adapter: bool
    notes: list[str]


def export_checkpoint(
    checkpoint: str,
    folder: str,
    *,
    iteration: int | None = None,
    base: str | None = None,
    config: str | None = None,
    lora: str | None = None,
    merge_lora: bool = False,
    dtype: str | None = None,
    max_file_bytes: int = 2**30,
    ignore: Sequence[str] = (),
    progress: bool = False,
) -> Exported:
    """The arguments are the flags of `pgkit export`."""
    extra("safetensors")
    path, most = as_directory(folder, "FOLDER"), as_count("--max-file-bytes", max_file_bytes)
    stored = StoredWeights(_opened(as_directory(checkpoint, "CHECKPOINT"), iteration))
    reader, is_partial = stored.reader, ADAPTER_ITEM in stored.reader.items
    named = None if base is None else named_base(base, with_weights=is_partial and merge_lora)
    origin = origin_in(stored, named, config, lora)
    base_folder = named or recorded_base(origin)
    _refuse_folder(path, [named, recorded_base(origin)])

    left_out = left_out_by_address(
        reader.read_object(LEFT_OUT_ITEM) if LEFT_OUT_ITEM in reader.items else {}
    )
    own_dtype = _trained_dtype(stored, origin, [each.epsilon for each in left_out.values()])
    known = Origin(origin.config, narrowed=frozenset(origin.narrowed), has_head=origin.has_head)
    keys = [*stored.keys, *(each.key for each in left_out)]
    facts = (known, own_dtype, predictions_in(keys))
    model = Pretrained.described(*facts, None, dtype, ignore)
    towers = (key for key in keys if key.startswith(TOWER) and not model.ignores(key))
    if PART_OF in origin.config and any(towers):
        reads_base = origin.lora and base_folder and (is_partial or not merge_lora)
        headers = headers_in(base_folder, origin.config) if base_folder and reads_base else None
        model = with_tower(model, headers or None)
    adapter = adapter_weights(model.architecture, origin.lora) if origin.lora else []
    frozen = _frozen(model, adapter) if adapter else []
    _require_fit(stored, model, [*model.weights, *adapter], frozen if is_partial else [])
    require_same_arguments(reader, origin.config)
    if config is None:
        _refuse_further_tokens(reader, model.architecture.vocab)

    files = _base_files(base_folder, origin, frozen) if is_partial or not merge_lora else None
    merged = adapters_by_address(model.architecture, origin.lora) if origin.lora else {}
    assembly = Assembly(stored, own_dtype, left_out, files, merged)
    source, notes = model, []
    where = base or origin.folder or origin.source or "the base model"
    if origin.lora and not merge_lora:
        source = Pretrained.described(*facts, Lora(origin.lora), dtype, ignore)
        if files:
            _require_same_base(assembly, frozen, where)
    elif is_partial and files is None:
        raise ConfigError(
            f"{reader.folder} leaves out the frozen weights, and {where} is not here to give "
            "them. Name that model with --base, as a folder or a hub name."
        )
    if (source.lora and not files) or (is_partial and not left_out):
        notes += [f"Could not check that the adapter was trained on {where}."]

    plan = FilePlan(source, most, origin.nested)
    generation = None if source.lora else origin.generation_config
    documents = plan.documents(origin.config, generation, base or origin.source)
    target = ExportFolder(path, documents, plan.shapes(), is_source=False)
    try:
        with target.staging() as staging:
            with progress_bar(f"Saving to {folder}", plan.nbytes, show=progress) as advance:
                for name, weights in plan.files().items():
                    _write(staging / name, target.metadata, plan, weights, assembly, advance)
            _require_same_base(assembly, [], where)
            for file in tokenizer_to_copy(base_folder, path) if base_folder else ():
                shutil.copyfile(file, staging / file.name)
            target.publish(staging)
        if source.is_whole and base_folder:
            add_processor(path, processor_in(base_folder))
    except OSError as error:
        if isinstance(error, PgkitError):
            raise
        raise PretrainedError(f"Cannot write {path}: {error}. Give another folder.") from error
    if not (source.lora or tokenizer_in(path)):
        notes += [f"{folder} has no tokenizer. To copy one, name a model that has it with --base."]
    elif base_folder and has_other_tokenizer(base_folder, path):
        notes += [f"{folder} keeps its tokenizer, which is not that of {where}."]
    return Exported(reader.folder, bool(source.lora), notes)


def _opened(directory: Path, iteration: int | None) -> CheckingReader:
    reader = CheckingReader(locate_in_verl(directory, iteration) or locate(directory, iteration))
    saved = global_step(reader.folder) if reader.iteration() is None else reader.iteration()
    if iteration is not None and saved not in (None, iteration):
        raise CheckpointError(f"{reader.folder} holds iteration {saved}, not {iteration}.")
    if reader.folder.parent.name == "optimizer" and (files := pretrained_folder(reader.folder)):
        raise ConfigError(f"verl saved these weights only as Hugging Face files. Use {files}.")
    for name, size in reader.file_sizes().items():
        reader.check_size(name, size)
    return reader


def _refuse_folder(path: Path, bases: list[Path | None]) -> None:
    if path.exists() and not path.is_dir():
        raise ConfigError(f"{path} is a file. Give a folder.")
    if is_checkpoint(path) or checkpoints_in(path):
        raise ConfigError(f"{path} holds a checkpoint. Give another folder, such as one inside it.")
    if path.exists() and any(base and path.samefile(base) for base in bases):
        raise ConfigError(f"{path} is the model that the run started from. Give another folder.")


def _trained_dtype(
    stored: StoredWeights, origin: StoredOrigin, epsilons: list[float]
) -> torch.dtype:
    """The embedding's or, if that was left out, the narrowest of those that were."""
    if place := stored.place(Address(EMBEDDING)):
        return stored.dtype(place)
    by_epsilon = {torch.finfo(dtype).eps: dtype for dtype in DTYPES.values()}
    return by_epsilon[max(epsilons)] if epsilons else declared_dtype(origin.config) or torch.float32


def _frozen(model: Pretrained, adapter: list[Weight]) -> list[Weight]:
    """The weights that LoRA does not train: all but a head."""
    trained = {run.address for weight in adapter for run in weight.runs}
    return [weight for weight in model.weights if weight.runs[0].address not in trained]


def _require_fit(
    stored: StoredWeights, model: Pretrained, weights: list[Weight], may_lack: list[Weight]
) -> None:
    folder, places = stored.reader.folder, []
    optional = {weight.name for weight in may_lack}
    missing: dict[str, None] = {}
    for name, run in [(weight.name, run) for weight in weights for run in weight.runs]:
        if (place := stored.place(run.address)) is None:
            if name not in optional:
                missing[name] = None
            continue
        places.append(place)
        rows, *columns = shape = stored.shape(place)
        if run.address.key == EMBEDDING or (
            run.address.key == OUTPUT and not model.architecture.labels
        ):
            rows = min(rows, run.whole[0])  # the rest is padding
        if (rows, *columns) != run.whole:
            raise ConfigError(
                f"{place[0]} is {list(shape)} in {folder}, and the config makes it "
                f"{list(run.whole)}. {_OTHER_CONFIG}."
            )
    if missing:
        raise ConfigError(f"{folder} does not hold {listed(list(missing), 4)}. {_OTHER_CONFIG}.")
    if others := stored.others(places, model.ignores):
        raise ConfigError(
            f"The Hugging Face model has no place for {listed(others, 4)} of {folder}. "
            f"{_OTHER_CONFIG}, or leave it out with --ignore {others[0].partition('[')[0]!r}."
        )


def _refuse_further_tokens(reader: CheckingReader, vocab: int) -> None:
    real = reader.read_object(VOCABULARY_ITEM) if VOCABULARY_ITEM in reader.items else {}
    if (own := real.get(EMBEDDING) or 0) > vocab:
        raise ConfigError(
            f"{reader.folder} has vocab_size={own}, and its Hugging Face config has {vocab}. Give "
            f"--config with vocab_size={own} to keep the further tokens, or with {vocab} to drop "
            "them as padding."
        )


def _base_files(folder: Path | None, origin: StoredOrigin, frozen: list[Weight]) -> Files | None:
    """`None` if they are not needed, or not there. The base may have more, such as a tower."""
    if not (folder and frozen and (headers := headers_in(folder, origin.config))):
        return None
    files = Files.check(
        headers,
        [w for w in frozen if not w.is_copy],
        str(folder),
        ("",),
        scale_block(origin.config),
    )
    # A copy has its original's values, wherever else the files may repeat them.
    originals = {w.runs[0].address: files.places[w.name] for w in frozen if not w.is_copy}
    copies = {w.name: originals[w.runs[0].address] for w in frozen if w.is_copy}
    return attrs.evolve(files, places=files.places | copies)


def _require_same_base(assembly: Assembly, weights: Iterable[Weight], base: str) -> None:
    """As to `weights`, and to all that has been read from the base before."""
    changed = [weight.name for weight in weights if assembly.base_differs(weight)]
    if differing := changed + assembly.wrong_base():
        other = ", or pass --merge-lora for the whole model" if changed else ""
        raise ConfigError(
            f"{assembly.stored.reader.folder} was trained on other values of "
            f"{listed(differing, 4)} than {base} has. Name the model that it was trained on with "
            f"--base{other}."
        )


def _write(
    path: Path,
    metadata: Mapping[str, str],
    plan: FilePlan,
    weights: list[Weight],
    assembly: Assembly,
    advance: Callable[[int], None],
) -> None:
    """A safetensors file, one tensor after another. The library takes only all of them at once."""
    source, spelled = plan.source, {dtype: name for name, dtype in DTYPES.items()}
    # Wider dtypes go first, so that every tensor is aligned.
    weights = sorted(weights, key=lambda w: (-source.dtype_of(w).itemsize, w.name))
    header: dict[str, object] = {"__metadata__": metadata}
    start = 0
    for weight in weights:
        stop = start + source.nbytes(weight)
        described = {"dtype": spelled[source.dtype_of(weight)], "shape": weight.shape}
        header[plan.name_in_file(weight.name)] = described | {"data_offsets": (start, stop)}
        start = stop
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    with path.open("wb") as file:
        file.write(struct.pack("<Q", len(text)) + text)
        for weight in weights:
            advance(file.write(bytes_of(assembly.whole(weight, source.dtype_of(weight)))))
