"""Write a Megatron model as a folder that transformers loads."""

import contextlib
import functools
import json
import os
import re
import shutil
import tempfile
from collections.abc import Iterable, Mapping
from pathlib import Path

import torch
import torch.distributed as dist

from pgkit._core.arguments import as_directory, as_flag, dtype_spelled
from pgkit._core.compat.megatron.wrappers import chunks_of
from pgkit._core.families.fields import CONFIG
from pgkit._core.families.hub import GENERATION_CONFIG, generation_config_of
from pgkit._core.families.table import OUTPUT
from pgkit._core.families.weights import Weight
from pgkit._core.families.writing import portable_config
from pgkit._core.model import record_of
from pgkit._core.protocols import Model
from pgkit.collections import ProcessGroupCollection
from pgkit.hf._built import config_as_built
from pgkit.hf._errors import PretrainedError, collective_of, extra
from pgkit.hf._gather import BUCKET_BYTES, Export
from pgkit.hf._plan import batches
from pgkit.hf._progress import progress_bar
from pgkit.hf._source import INDEX, SINGLE

STEP = "save a model"
_WEIGHT_FILE = re.compile(r"model(-\d+-of-\d+)?\.safetensors(\.index\.json)?")


def save_pretrained(
    model: Model,
    path: str | os.PathLike[str],
    *,
    groups: ProcessGroupCollection | None = None,
    dtype: torch.dtype | str | None = None,
    max_file_bytes: int = 2**30,
    hf_config: object = None,
    ignore: str | Iterable[str] = (),
    progress: bool = True,
) -> None:
    """Write the config, the generation config and safetensors weights. All members call it.

    The first member writes, and holds one file's tensors at a time. An earlier model in the folder
    is replaced only once the new one is complete. Other files, such as a tokenizer's, stay.

    Args:
        model: From `from_pretrained`, or built on a config from `convert_config`.
        path: The folder. It is made if need be.
        groups: The model's collection.
        dtype: What to cast to. The default is the model's own.
        max_file_bytes: The most that a file holds, unless one tensor is larger.
        hf_config: As in `iter_weights`.
        ignore: As in `iter_weights`.
        progress: Whether the first member shows a progress bar on standard error.

    Raises:
        PretrainedError: On every member, if the folder cannot be written.
        ConfigError: As in `iter_weights`, or if transformers would compute something else from
            the config than the model does. The message names the setting.
    """
    export = Export.of(STEP, model, groups, dtype, hf_config, ignore, max_file_bytes=max_file_bytes)
    collective, first = collective_of(export.groups), export.groups.layout.ranks[0]
    writes = dist.get_rank() == first
    save_file = collective.run(STEP, lambda: extra("safetensors.torch").save_file)
    show = collective.run(STEP, lambda: as_flag("progress", progress, absent=True)) and writes
    most = export.limits["max_file_bytes"] // export.dtype.itemsize
    files = _file_names(batches(export.weights, most))
    total = sum(weight.numel for weight in export.weights) * export.dtype.itemsize
    documents = collective.run(STEP, lambda: _documents(export, model, hf_config, files, total))

    with contextlib.ExitStack() as stack:
        staging = collective.run(STEP, lambda: _stage(path, documents, stack) if writes else None)
        advance = stack.enter_context(progress_bar(f"Saving to {path}", total, show=show))

        def write(name: str, tensors: dict[str, torch.Tensor]) -> None:
            if staging:
                save_file(tensors, staging / name, metadata={"format": "pt"})
                shutil.copymode(staging / CONFIG, staging / name)  # safetensors ignores the umask
                advance(sum(tensor.nbytes for tensor in tensors.values()))
            tensors.clear()

        bucket = BUCKET_BYTES // export.dtype.itemsize
        for name, weights in files.items():
            gathered = export.gather(weights, bucket, to=first)
            tensors = {key: tensor.cpu() for key, tensor in gathered if writes}
            collective.run(STEP, functools.partial(write, name, tensors))
        collective.run(STEP, lambda: _publish(staging) if staging else None)


def _file_names(runs: list[list[Weight]]) -> dict[str, list[Weight]]:
    if len(runs) == 1:
        return {SINGLE: runs[0]}
    return {f"model-{n:05}-of-{len(runs):05}.safetensors": run for n, run in enumerate(runs, 1)}


def _documents(
    export: Export, model: Model, hf_config: object, files: Mapping[str, list[Weight]], total: int
) -> dict[str, object]:
    with_head = not export.ignores(OUTPUT)
    built = config_as_built(
        model, export.hf_config, trims=hf_config is not None, with_head=with_head
    )
    documents: dict[str, object] = {CONFIG: portable_config(built, dtype_spelled(export.dtype))}
    origin = record_of(chunks_of(model)[0]).origin
    generation = origin.generation_config if origin else None
    if generation is None and dist.get_rank() == export.groups.layout.ranks[0]:
        generation = generation_config_of(hf_config)
    if generation is not None:
        documents[GENERATION_CONFIG] = generation
    if SINGLE not in files:
        weight_map = {weight.name: name for name, weights in files.items() for weight in weights}
        documents[INDEX] = {"metadata": {"total_size": total}, "weight_map": weight_map}
    return documents


def _stage(path: object, documents: Mapping[str, object], stack: contextlib.ExitStack) -> Path:
    """A folder inside `path`, with the JSON files, that lasts as long as `stack`."""
    folder = as_directory(path, "path")
    folder.mkdir(parents=True, exist_ok=True)
    staging = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix=".saving-", dir=folder)))
    for name, content in documents.items():
        (staging / name).write_text(json.dumps(content, indent=2) + "\n")
    return staging


def _publish(staging: Path) -> None:
    """The config goes first and comes last, so that a mix of two models never loads."""
    folder = staging.parent
    # Out of the clean-up's reach: from here on it may be the only model there is.
    saved = staging.rename(folder / staging.name.replace(".saving-", "saved-"))
    try:
        (folder / CONFIG).unlink(missing_ok=True)
        for old in list(folder.iterdir()):
            if _WEIGHT_FILE.fullmatch(old.name):
                old.unlink()
        for new in sorted(saved.iterdir(), key=lambda file: file.name == CONFIG):
            new.replace(folder / new.name)
    except OSError as error:
        raise PretrainedError(
            f"Cannot replace the model in {folder}: {error}. Move the files of {saved} there."
        ) from error
    saved.rmdir()
