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
from pgkit._core.families.fields import CONFIG, config_dict, head_class
from pgkit._core.families.hub import GENERATION_CONFIG, generation_config_of
from pgkit._core.families.peft_targets import targets_in_multimodal
from pgkit._core.families.table import OUTPUT
from pgkit._core.families.weights import Weight
from pgkit._core.families.writing import portable_config
from pgkit._core.model import record_of
from pgkit._core.pretrained import Pretrained, names_in_source
from pgkit._core.protocols import Model
from pgkit._errors import ConfigError
from pgkit.collections import ProcessGroupCollection
from pgkit.hf._built import config_as_built
from pgkit.hf._errors import PretrainedError, collective_of, extra
from pgkit.hf._gather import BUCKET_BYTES, Export
from pgkit.hf._head import BY_SEQUENCE, BY_TOKEN
from pgkit.hf._lora import ADAPTER_CONFIG, ADAPTER_FILE
from pgkit.hf._progress import progress_bar
from pgkit.hf._source import INDEX, SINGLE

STEP = "save a model"
_TASKS = {None: "CAUSAL_LM", BY_SEQUENCE: "SEQ_CLS", BY_TOKEN: "TOKEN_CLS"}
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
    generation_config: object = None,
    merge_lora: bool = False,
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
        generation_config: A dict or a `GenerationConfig` to write in place of the model's own.
        merge_lora: For a LoRA model, whether to write the whole model with the adapter merged in.
            Otherwise the folder is PEFT's, and has the adapter and any head in one file.

    Raises:
        PretrainedError: On every member, if the folder cannot be written.
        ConfigError: As in `iter_weights`, or if transformers would compute something else from
            the config than the model does. The message names the setting.
    """
    asked = functools.partial(Pretrained.of, model, dtype, hf_config, ignore, merge_lora)
    export = Export.of(STEP, model, groups, asked, max_file_bytes=max_file_bytes)
    collective, first = collective_of(export.groups), export.groups.layout.ranks[0]
    writes = dist.get_rank() == first
    save_file = collective.run(STEP, lambda: extra("safetensors.torch").save_file)
    show = collective.run(STEP, lambda: as_flag("progress", progress, absent=True)) and writes
    all_weights, config = export.source.weights, ADAPTER_CONFIG if export.source.lora else CONFIG
    files = _file_names(export.batches(all_weights, export.limits["max_file_bytes"]))
    files = {ADAPTER_FILE: all_weights} if export.source.lora else files
    total = sum(map(export.nbytes, all_weights))
    describe = functools.partial(_documents, export, hf_config, generation_config, files, total)
    documents = collective.run(STEP, describe)
    # An adapter is loaded onto the model that it names.
    named = names_in_source(model) if export.source.lora else str

    with contextlib.ExitStack() as stack:
        staging = collective.run(STEP, lambda: _stage(path, documents, stack) if writes else None)
        advance = stack.enter_context(progress_bar(f"Saving to {path}", total, show=show))

        def write(name: str, tensors: dict[str, torch.Tensor]) -> None:
            if staging:
                save_file(tensors, staging / name, metadata={"format": "pt"})
                shutil.copymode(staging / config, staging / name)  # safetensors ignores the umask
                advance(sum(tensor.nbytes for tensor in tensors.values()))
            tensors.clear()

        for name, weights in files.items():
            gathered = export.gather(weights, BUCKET_BYTES, to=first)
            tensors = {named(key): tensor.cpu() for key, tensor in gathered if writes}
            collective.run(STEP, functools.partial(write, name, tensors))
        collective.run(STEP, lambda: _publish(staging, config) if staging else None)


def _file_names(runs: list[list[Weight]]) -> dict[str, list[Weight]]:
    if len(runs) == 1:
        return {SINGLE: runs[0]}
    return {f"model-{n:05}-of-{len(runs):05}.safetensors": run for n, run in enumerate(runs, 1)}


def _documents(
    export: Export, hf_config: object, given: object, files: Mapping[str, list[Weight]], total: int
) -> dict[str, object]:
    source, origin = export.source, record_of(chunks_of(export.model)[0]).origin
    has_head = bool(source.architecture.labels)
    with_output = not (has_head or source.ignores(OUTPUT))
    built = config_as_built(
        export.model, source.config, trims=hf_config is not None, with_head=with_output
    )
    if not (given is None or isinstance(given, Mapping) or hasattr(given, "to_json_string")):
        raise ConfigError(f"generation_config is a {type(given).__name__}. Give a dict.")
    if source.lora:
        task = _TASKS[head_class(built) if has_head else None]
        about = {"peft_type": "LORA", "task_type": task, "inference_mode": True}
        about |= {"base_model_name_or_path": origin and origin.source}
        about |= {"modules_to_save": ["score"] * has_head or None}
        if origin and origin.multimodal:
            about |= targets_in_multimodal(source.architecture, source.lora)
        asked = {} if given is None else {GENERATION_CONFIG: config_dict(given)}
        return {ADAPTER_CONFIG: source.lora | about, **asked}
    portable = portable_config(built, dtype_spelled(source.dtype), with_head=has_head)
    if portable.get("num_nextn_predict_layers"):
        portable["num_nextn_predict_layers"] = source.architecture.predictions
    documents: dict[str, object] = {CONFIG: portable}
    generation = origin.generation_config if origin else None
    generation = generation if given is None else config_dict(given)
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
    if CONFIG in documents and (folder / ADAPTER_CONFIG).exists():
        raise ConfigError(
            f"{folder} holds an adapter, which transformers would load on top of this model. "
            "Give another folder."
        )
    folder.mkdir(parents=True, exist_ok=True)
    staging = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix=".saving-", dir=folder)))
    for name, content in documents.items():
        (staging / name).write_text(json.dumps(content, indent=2) + "\n")
    return staging


def _publish(staging: Path, config: str) -> None:
    """The config goes first and comes last, so that a mix of two models never loads."""
    folder = staging.parent
    # Out of the clean-up's reach: from here on it may be the only model there is.
    saved = staging.rename(folder / staging.name.replace(".saving-", "saved-"))
    try:
        (folder / config).unlink(missing_ok=True)
        for old in list(folder.iterdir()):
            if config == CONFIG and _WEIGHT_FILE.fullmatch(old.name):
                old.unlink()
        for new in sorted(saved.iterdir(), key=lambda file: file.name == config):
            new.replace(folder / new.name)
    except OSError as error:
        raise PretrainedError(
            f"Cannot replace the model in {folder}: {error}. Move the files of {saved} there."
        ) from error
    saved.rmdir()
