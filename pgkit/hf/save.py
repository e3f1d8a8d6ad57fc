"""Write a Megatron model as a folder that transformers loads."""

import contextlib
import functools
import os
import shutil
from collections.abc import Iterable, Mapping
from pathlib import Path

import torch
import torch.distributed as dist

from pgkit.arguments import Json, as_directory, as_flag
from pgkit.collections import ProcessGroupCollection
from pgkit.errors import ConfigError, listed
from pgkit.families.built import config_as_built
from pgkit.families.extra import extra
from pgkit.families.fields import config_dict
from pgkit.families.hub import generation_config_of
from pgkit.families.table import OUTPUT
from pgkit.hf.export import BUCKET_BYTES, Export, as_asked
from pgkit.hf.file_plan import FilePlan
from pgkit.hf.folder import ExportFolder
from pgkit.hf.lora import changed_base
from pgkit.hf.progress import progress_bar
from pgkit.hf.vision.processor import add_processor
from pgkit.hf.vision.source import loaded_of
from pgkit.models.lora import lora_of
from pgkit.models.parts import LANGUAGE, Parts
from pgkit.models.record import record_of
from pgkit.protocols import Model
from pgkit.tensors.view import ModelView
from pgkit.upstream.megatron.wrappers import chunks_of

STEP = "save a model"


def save_pretrained(
    model: Model | Parts,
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
    is replaced only once the new one is complete. Other files, such as a tokenizer's, stay. Two
    saves to one folder take turns. A model with a vision tower also gets its processor's files.

    A save that is killed while it moves files leaves the rest of the new model in `saved-*`, and
    the earlier one in `replaced-*`. Before that, it leaves a `.saving-*` that you can delete.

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
        ConfigError: As in `iter_weights`; if transformers would compute something else from the
            config than the model does; if an adapter's base has changed since it was loaded; or if
            the folder has weights or settings that this model cannot replace.
    """
    asked = functools.partial(as_asked, model, dtype, hf_config, ignore, merge_lora)
    export = Export.of(STEP, model, groups, asked, max_file_bytes=max_file_bytes)
    collective, first = export.collective, export.first
    writes = dist.get_rank() == first
    save_file = collective.run(STEP, lambda: extra("safetensors.torch").save_file)
    show = collective.run(STEP, lambda: as_flag("progress", progress, absent=True)) and writes
    only_tower = isinstance(model, Parts) and not model.parts[LANGUAGE].chunks
    if export.source.lora:
        collective.run(STEP, lambda: None if only_tower else _require_loaded_base(export))
    lora = None if only_tower else lora_of(export.model)
    plan = FilePlan(export.source, export.limits["max_file_bytes"], bool(lora and lora.nested))
    describe = functools.partial(_documents, export, plan, hf_config, generation_config)
    documents = collective.run(STEP, lambda: {} if only_tower else describe())

    with contextlib.ExitStack() as stack:
        folder = collective.run(
            STEP, lambda: _folder(path, export.model, plan, documents) if writes else None
        )
        staging = collective.run(STEP, lambda: folder and stack.enter_context(folder.staging()))
        advance = stack.enter_context(progress_bar(f"Saving to {path}", plan.nbytes, show=show))

        def write(name: str, tensors: dict[str, torch.Tensor]) -> None:
            if folder and staging:
                save_file(tensors, staging / name, metadata=folder.metadata)
                # safetensors ignores the umask.
                shutil.copymode(staging / folder.config, staging / name)
                advance(sum(tensor.nbytes for tensor in tensors.values()))
            tensors.clear()

        for name, weights in plan.files().items():
            gathered = export.gather(weights, BUCKET_BYTES, to=first)
            tensors = {plan.name_in_file(key): tensor.cpu() for key, tensor in gathered if writes}
            collective.run(STEP, functools.partial(write, name, tensors))
        collective.run(STEP, lambda: folder.publish(staging) if folder and staging else None)
    if isinstance(model, Parts) and export.source.is_whole:
        files = loaded_of(model).processor
        collective.run(STEP, lambda: add_processor(folder.path, files) if folder else None)


def _require_loaded_base(export: Export) -> None:
    """An adapter's folder only names its base, so any change to that would be lost."""
    changed = changed_base(ModelView.of(export.model, export.groups))
    if lost := sorted(key for key in changed if not export.source.ignores(key)):
        raise ConfigError(
            f"The base model's {listed(lost, 4)} changed after from_pretrained, so the adapter "
            "alone would load as another model. Pass merge_lora=True to save the whole model."
        )


def _documents(export: Export, plan: FilePlan, hf_config: object, given: object) -> Json:
    source, origin = export.source, record_of(chunks_of(export.model)[0]).origin
    with_output = not (source.architecture.labels or source.ignores(OUTPUT))
    built = config_as_built(export.model, source.config, with_head=with_output)
    if not (given is None or isinstance(given, Mapping) or hasattr(given, "to_json_string")):
        raise ConfigError(f"generation_config is a {type(given).__name__}. Give a dict.")
    generation = None if given is None else config_dict(given)
    if generation is None and not source.lora:
        generation = origin.generation_config if origin else None
        if generation is None and dist.get_rank() == export.first:
            generation = generation_config_of(hf_config)
    return plan.documents(built, generation, origin.source if origin else None)


def _folder(path: object, model: Model, plan: FilePlan, documents: Json) -> ExportFolder:
    folder, origin = as_directory(path, "path"), record_of(chunks_of(model)[0]).origin
    is_source = bool(origin and origin.source and Path(origin.source).resolve() == folder.resolve())
    return ExportFolder(folder, documents, plan.shapes(), is_source)
