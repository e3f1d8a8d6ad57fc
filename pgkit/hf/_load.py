"""Build a Megatron model from Hugging Face files."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import attrs
import torch
import torch.distributed as dist
from megatron.core.models.gpt import GPTModel

from pgkit._core.arguments import as_flag
from pgkit._core.configs import as_dtype, ddp_config_from, declared_dtype, user_fields
from pgkit._core.families.fields import CONFIG, config_dict, read_architecture, read_json
from pgkit._core.families.hub import GENERATION_CONFIG
from pgkit._core.families.weights import Weight, weights_of
from pgkit._core.groups.resolve import resolve_collection
from pgkit._core.model import weights_changed
from pgkit._core.shards.model import model_shards
from pgkit._core.shards.shard import Shard
from pgkit._errors import ConfigError, listed
from pgkit.collections import ProcessGroupCollection
from pgkit.hf._errors import collective_of, extra
from pgkit.hf._files import Files, opened
from pgkit.hf._pieces import WeightView, cut
from pgkit.hf._progress import progress_bar
from pgkit.hf._source import STEP, ModelSource
from pgkit.training import convert_config, get_model, gpt_layer_spec, gpt_model_kwargs, wrap_model

# They decide which collectives a rank makes.
_SHARED_DDP_FIELDS = ("use_distributed_optimizer", "overlap_grad_reduce", "overlap_param_gather")


def from_pretrained(
    name_or_path: str | os.PathLike[str],
    *,
    groups: ProcessGroupCollection | None = None,
    dtype: torch.dtype | str | None = None,
    wrap_with_ddp: bool = True,
    ddp_config: object = None,
    megatron_config: object = None,
    hf_config: object = None,
    revision: str | None = None,
    progress: bool = True,
) -> list[Any]:
    """Build a Hugging Face model as `GPTModel` chunks, and load its weights. All members call it.

    Each rank reads only its own slices. One rank of each machine downloads.

    Args:
        name_or_path: A hub name, or a folder with a config.json and safetensors weights.
        groups: The collection to build on.
        dtype: `"bf16"`, `"fp16"`, `"fp32"` or a torch dtype. The default is the model's own.
        wrap_with_ddp: Whether to finish with `wrap_model`. A model that is only run needs no DDP.
        ddp_config: As in `wrap_model`.
        megatron_config: As in `convert_config`, for settings such as sequence parallelism.
        hf_config: A config to use in place of the model's config.json.
        revision: A branch, tag or commit of a hub model.
        progress: Whether the first member shows a progress bar on standard error.

    Returns:
        This rank's chunks, as `get_model` gives them.

    Raises:
        PretrainedError: On every member, if a file is missing or damaged on any, or if a tensor is
            missing, unexpected or of the wrong shape.
        ConfigError: As in `convert_config`.
        LayoutError: The model cannot take the layout. No weights have been downloaded yet.
    """
    groups = resolve_collection(groups)
    collective = collective_of(groups)
    collective.begin(STEP, lambda: extra("safetensors") and None)
    flags = {"wrap_with_ddp": wrap_with_ddp, "progress": progress}
    wrap_with_ddp, progress = collective.run(
        STEP, lambda: [as_flag(*flag, absent=True) for flag in flags.items()]
    )
    source = ModelSource.find(name_or_path, revision, collective)
    needed = collective.step(STEP, lambda: hf_config is None, any)
    config_file = source.required(CONFIG) if needed else None

    def read_request() -> tuple[dict[str, object], dict[str, object], dict[str, object]]:
        described = config_dict(config_file if hf_config is None else hf_config)
        fields, ddp = _megatron_fields(megatron_config, dtype), ddp_config_from(ddp_config)
        config = convert_config(described, fields, groups=groups)  # refuses before any download
        shared = {"wrap_with_ddp": wrap_with_ddp, "sequence_parallel": config.sequence_parallel}
        shared |= {name: wrap_with_ddp and getattr(ddp, name) for name in _SHARED_DDP_FIELDS}
        return described, fields, shared

    described, fields, shared = collective.run(STEP, read_request)
    collective.agree_on(STEP, shared | {"the model's config": described})
    weights = weights_of(read_architecture(described))
    generation = source.file(GENERATION_CONFIG)
    paths = source.weight_files(described.get("transformers_weights"))
    files = collective.run(STEP, lambda: Files.check(paths, weights, source.name))
    stored = {"dtype": declared_dtype(described) or files.dtype(weights[0])}
    config = collective.run(STEP, lambda: convert_config(described | stored, fields, groups=groups))
    generating = collective.run(STEP, lambda: generation and read_json(generation))
    config.origin = attrs.evolve(config.origin, generation_config=generating)
    collective.agree_on(STEP, {"the model's dtype": config.params_dtype})

    def provide(**chunk: Any) -> GPTModel:
        spec = gpt_layer_spec(config, chunk["vp_stage"])
        return GPTModel(config, spec, **gpt_model_kwargs(described), **chunk)

    # The files give every weight. But a layer that the user adds later needs its initialisation.
    initializes, config.perform_initialization = config.perform_initialization, False
    model = get_model(provide, wrap_with_ddp=False, groups=groups)
    config.perform_initialization = initializes
    show, label = progress and dist.get_rank() == groups.layout.ranks[0], f"Loading {source.name}"
    collective.run(STEP, lambda: _fill(model_shards(model, groups), weights, files, label, show))
    source.require_unchanged()
    weights_changed(model)
    return wrap_model(model, ddp_config=ddp_config, groups=groups) if wrap_with_ddp else model


def _megatron_fields(megatron_config: object, dtype: object) -> dict[str, object]:
    fields = user_fields(megatron_config)
    if dtype in (None, "auto"):
        return fields
    wanted = as_dtype("dtype", dtype)
    if fields.get("params_dtype", wanted) != wanted:
        raise ConfigError(
            f"dtype={dtype!r}, and megatron_config has {fields['params_dtype']}. Keep one of them."
        )
    return fields | {"params_dtype": wanted}


def _fill(
    shards: list[Shard], weights: Sequence[Weight], files: Files, label: str, show: bool
) -> None:
    pieces, others = cut(shards, weights)
    # Frozen at zero are the biases that Megatron has and the model lacks.
    if unknown := sorted({shard.key for shard in others if shard.owner.requires_grad}):
        raise ConfigError(
            f"megatron_config adds {listed(unknown, 4)}, which the Hugging Face model has no "
            "weights for. Leave that setting out."
        )
    for shard in shards:
        if shard.padded:
            shard.tensor.zero_()
    by_file: dict[Path, list[WeightView]] = {}
    for piece in pieces:
        by_file.setdefault(files.entry(piece.weight).path, []).append(piece)
    with progress_bar(label, sum(piece.tensor.nbytes for piece in pieces), show=show) as advance:
        for path, in_file in by_file.items():
            with opened(path) as file:
                for piece in in_file:
                    piece.tensor.copy_(files.read(file, piece.weight, piece.box))
                    advance(piece.tensor.nbytes)
