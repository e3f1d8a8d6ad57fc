"""Build a Megatron model from Hugging Face files."""

import logging
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import attrs
import torch
import torch.distributed as dist

from pgkit.arguments import Json, as_flag
from pgkit.collections import ModuleGroups, ProcessGroupCollection
from pgkit.collections.collective import Collective
from pgkit.collections.resolve import resolve_collection
from pgkit.errors import ConfigError, listed
from pgkit.families.architecture import Architecture
from pgkit.families.extra import extra
from pgkit.families.fields import CONFIG, config_dict, read_architecture, read_json
from pgkit.families.hub import GENERATION_CONFIG
from pgkit.families.limits import MAX_PREDICTIONS
from pgkit.families.multimodal import multimodal_family
from pgkit.families.peft_targets import adapter_weights
from pgkit.families.registry import FAMILIES
from pgkit.families.rotary import refuse_default_base
from pgkit.families.table import LM_HEAD
from pgkit.families.weights import Weight, prediction_names, weights_of
from pgkit.families.writing import PART_OF
from pgkit.hf.errors import PretrainedError, collective_of
from pgkit.hf.files import Files, read_headers, scale_block
from pgkit.hf.head import install_head, with_head
from pgkit.hf.lora import LoraRequest, add_adapters
from pgkit.hf.pretrained import cut
from pgkit.hf.progress import progress_bar
from pgkit.hf.source import (
    ADAPTER_CONFIG,
    ADAPTER_FILE,
    STEP,
    VALUE_HEADS,
    ModelFiles,
    require_unchanged,
)
from pgkit.hf.vision.load import load_whole
from pgkit.hf.vision.weights import as_in_files
from pgkit.models.lora import Lora
from pgkit.tensors.shard import Shard
from pgkit.tensors.view import ModelView
from pgkit.training import convert_config, get_model, gpt_layer_spec, gpt_model_kwargs, wrap_model
from pgkit.training.block_spec import prediction_spec
from pgkit.training.config_reading import as_dtype, ddp_config_from, declared_dtype, user_fields
from pgkit.training.hybrid_spec import hybrid_stack_spec
from pgkit.training.refusals import check_hybrid_config
from pgkit.upstream.megatron.language_models import LanguageModel, gpt_model, hybrid_model

_log = logging.getLogger("pgkit.hf")
_HEAD = "score."
# They decide which collectives a rank makes.
_SHARED_DDP_FIELDS = ("use_distributed_optimizer", "overlap_grad_reduce", "overlap_param_gather")


def from_pretrained(
    name_or_path: str | os.PathLike[str],
    *,
    groups: ProcessGroupCollection | ModuleGroups | None = None,
    dtype: torch.dtype | str | None = None,
    wrap_with_ddp: bool = True,
    ddp_config: object = None,
    megatron_config: object = None,
    hf_config: object = None,
    revision: str | None = None,
    progress: bool = True,
    head: str | None = None,
    lora: object = None,
    vision: bool | None = None,
) -> Any:
    """Build a Hugging Face model as Megatron's chunks, and load its weights. All members call it.

    Each rank reads only its own slices. One rank of each machine downloads.

    A file counts as absent only if the hub says so, now or in an answer that the cache remembers.
    A server error, a rate limit, a refused login, a timeout or a lost connection is an error, also
    for an optional file such as generation_config.json. A model whose files are all in the cache
    loads during an outage. With `HF_HUB_OFFLINE=1` the cache is taken to be the whole model, and a
    warning is logged if it may be missing the generation config.

    Args:
        name_or_path: A hub name, or a folder with a config.json and weights, as safetensors or
            as `pytorch_model.bin`.
        groups: The collection to build on; or a `ModuleGroups` with the modules `language` and
            `vision`, which loads the model with its vision tower.
        dtype: `"bf16"`, `"fp16"`, `"fp32"` or a torch dtype. The default is the model's own.
        wrap_with_ddp: Whether to finish with `wrap_model`. A model that is only run needs no DDP.
        ddp_config: As in `wrap_model`.
        megatron_config: As in `convert_config`, for settings such as sequence parallelism.
        hf_config: A config to use in place of the model's config.json.
        revision: A branch, tag or commit of a hub model.
        progress: Whether the first member shows a progress bar on standard error.
        head: `"value"` for a critic: one value for each token in place of the logits. It is the
            files' `score`, if they have one. A classification model has its own head without it.
        lora: The fields of PEFT's `LoraConfig`, or the folder of a saved adapter. Only the adapter
            and a head are then trained. `False` leaves out an adapter in the model's own folder.
        vision: `True` to load the vision tower too, on all ranks of one collection.

    Returns:
        This rank's chunks, as `get_model` gives them. With a tower, a `MultimodalModel`.

    Raises:
        PretrainedError: On every member, if a file is missing or damaged on any, or if a tensor is
            missing, unexpected or of the wrong shape.
        ConfigError: As in `convert_config`, or if the folder has an adapter that `lora` is not.
        LayoutError: The model cannot take the layout. No weights have been downloaded yet.
    """
    if isinstance(groups, ModuleGroups) or vision not in (None, False):
        options = {"dtype": dtype, "wrap_with_ddp": wrap_with_ddp, "ddp_config": ddp_config}
        options |= {"megatron_config": megatron_config, "hf_config": hf_config}
        options |= {"revision": revision, "progress": progress, "head": head, "lora": lora}
        return load_whole(from_pretrained, name_or_path, groups, vision, options)
    groups = resolve_collection(groups)
    collective = collective_of(groups)
    collective.begin(STEP, lambda: extra("safetensors") and None)
    flags = {"wrap_with_ddp": wrap_with_ddp, "progress": progress}
    wrap_with_ddp, progress = collective.run(
        STEP, lambda: [as_flag(*flag, absent=True) for flag in flags.items()]
    )
    source = ModelFiles.find(name_or_path, revision, collective)
    needed = collective.step(STEP, lambda: hf_config is None, any)
    config_file = source.required(CONFIG) if needed else source.file(CONFIG)

    def read_request() -> _Request:
        own = read_json(config_file) if config_file else {}
        base = _base_config(own, hf_config)
        multimodal = isinstance(own.get("text_config"), dict) or PART_OF in base
        adapter = None if lora is None or lora is False else LoraRequest.read(lora)
        if read_architecture(base).pattern:
            _refuse_in_hybrid(lora=adapter and lora, head=head)
        adapter = adapter and adapter.in_text_names(read_architecture(base), multimodal=multimodal)
        described = with_head(base, head, adapter)
        fields, ddp = _megatron_fields(megatron_config, dtype), ddp_config_from(ddp_config)
        config = convert_config(described, fields, groups=groups)  # refuses before any download
        shape = attrs.evolve(read_architecture(described), predictions=config.mtp_num_layers or 0)
        if shape.labels and shape.predictions:
            raise ConfigError("mtp_num_layers needs the language model's head. Leave it out.")
        if shape.pattern:
            _refuse_in_hybrid(architectures=shape.labels and described["architectures"])
            check_hybrid_config(config)
        shared = {"wrap_with_ddp": wrap_with_ddp, "sequence_parallel": config.sequence_parallel}
        shared |= {name: wrap_with_ddp and getattr(ddp, name) for name in _SHARED_DDP_FIELDS}
        shared |= {"the model's config": described}
        shared |= {"lora": adapter.config if adapter else lora}
        weights = [weight for weight in weights_of(shape) if not weight.is_copy]
        saved = adapter.files(shape) if adapter else None
        if adapter and PART_OF in base:
            adapter = _beside_tower(adapter, saved)
        new_head = described is not base
        return _Request(
            described, fields, shared, shape, weights, adapter, saved, new_head, multimodal
        )

    asked = collective.run(STEP, read_request)
    collective.agree_on(STEP, asked.shared)
    described, shape, first = asked.config, asked.shape, dist.get_rank() == groups.layout.ranks[0]
    generation = source.file(GENERATION_CONFIG)
    if lora is not False and not source.lenient:
        _refuse_adapter_beside(source, asked.lora)
    if asked.new_head and not source.lenient:
        _refuse_head_beside(source, asked.lora)
    paths = source.weight_files(described.get("transformers_weights"))
    files, weights = collective.run(STEP, lambda: _files(paths, asked, source))
    asked = attrs.evolve(asked, weights=weights)
    if first:
        _note_skipped(files, source.name, can_predict=not shape.pattern)
    if first and asked.lora and asked.adapter_files:
        _note_skipped(asked.adapter_files, str(asked.lora.folder))
    stored = {"dtype": declared_dtype(described) or files.dtype(asked.weights[0])}
    config = collective.run(
        STEP, lambda: convert_config(described | stored, asked.fields, groups=groups)
    )
    narrowed = (w.name for w in asked.weights if w.float32 and files.dtype(w).itemsize < 4)
    config.origin = attrs.evolve(
        config.origin,
        generation_config=collective.run(STEP, lambda: generation and read_json(generation)),
        narrowed=frozenset(narrowed),
        has_head=bool(shape.labels),
        source=source.name,
        multimodal=asked.multimodal,
    )
    if first and "params_dtype" not in asked.fields:
        _note_rounding(asked.weights, files, config.params_dtype)
    collective.agree_on(STEP, {"the model's dtype": config.params_dtype})

    def provide(**chunk: Any) -> LanguageModel:
        if shape.pattern:
            chunk |= gpt_model_kwargs(described)
            return hybrid_model(config, hybrid_stack_spec(config), shape.pattern, **chunk)
        # Transformer Engine's linears hide their inputs behind a fused norm.
        spec = gpt_layer_spec(config, chunk["vp_stage"], layers="torch" if asked.lora else None)
        chunk |= gpt_model_kwargs(described)
        if shape.predictions and chunk["post_process"]:
            stage = (chunk["vp_stage"], groups.pp.rank())
            chunk["mtp_block_spec"] = prediction_spec(config, spec, *stage)
        chunk["share_embeddings_and_output_weights"] &= not shape.labels
        built = gpt_model(config, spec, **chunk)
        if shape.labels and chunk["post_process"]:
            install_head(built, shape, described, torch.initial_seed())
        return built

    # The files give every weight. But a layer that the user adds later needs its initialisation.
    initializes, config.perform_initialization = config.perform_initialization, False
    model = get_model(provide, wrap_with_ddp=False, groups=groups)
    config.perform_initialization = initializes
    view, label = ModelView.of(model, groups), f"Loading {source.name}"
    shards = collective.run(STEP, view.shards)
    with view.filling():
        collective.run(STEP, lambda: _fill_base(shards, asked, files, label, progress and first))
        source.require_unchanged()
        if asked.lora:
            _adapt(view, shards, asked, asked.lora, collective)
    return wrap_model(model, ddp_config=ddp_config, groups=groups) if wrap_with_ddp else model


@attrs.frozen(eq=False)
class _Request:
    """What was asked for, once it has been checked.

    Attributes:
        fields: The user's, of `TransformerConfig`.
        shared: What all members must agree on.
        weights: Those of the base model.
        new_head: Whether the model is to have another head than its config names.
        multimodal: Whether the model's config.json makes it the text part of a larger one.
    """

    config: Json
    fields: dict[str, object]
    shared: dict[str, object]
    shape: Architecture
    weights: list[Weight]
    lora: LoraRequest | None
    adapter_files: Files | None
    new_head: bool
    multimodal: bool


def _refuse_in_hybrid(**given: object) -> None:
    for name, value in given.items():
        if value:
            raise ConfigError(
                f"{name}={value!r:.200} is not supported in a hybrid model, which pgkit trains "
                "whole, as a causal language model. Leave it out."
            )


def _beside_tower(adapter: LoraRequest, saved: Files | None) -> LoraRequest:
    if saved and saved.skipped:
        raise PretrainedError(
            f"{adapter.folder} has {listed(saved.skipped, 2)}, and pgkit adapts only the language "
            "model. Merge the adapter with PEFT first."
        )
    return attrs.evolve(adapter, nested=True)


def _base_config(own: Json, hf_config: object) -> Json:
    """`own` is the model's config.json."""
    if hf_config is None:
        return config_dict(own)
    given = config_dict(hf_config)
    defaults = FAMILIES[read_architecture(given).family].defaults
    refuse_default_base(given, defaults, config_dict(own))
    return given


def _refuse_adapter_beside(source: ModelFiles, lora: LoraRequest | None) -> None:
    """transformers loads it on top of the model."""
    beside = source.file(ADAPTER_CONFIG)

    def check() -> None:
        if beside and not (lora and lora.folder and beside.samefile(lora.folder / ADAPTER_CONFIG)):
            raise ConfigError(
                f"{source.name} holds an adapter beside the model. Pass lora={str(beside.parent)!r}"
                " to load it too, or lora=False for the model alone. To use another adapter, move "
                f"{ADAPTER_CONFIG} away."
            )

    if beside:
        source.file(ADAPTER_FILE)  # so that a hub model's folder has all that lora= needs
    source.collective.run(STEP, check)


def _refuse_head_beside(source: ModelFiles, lora: LoraRequest | None) -> None:
    found = [file for name in VALUE_HEADS if (file := source.file(name))]

    def check() -> None:
        of_adapter = [lora.folder / name for name in VALUE_HEADS] if lora and lora.folder else []
        if file := next(filter(Path.exists, [*found, *of_adapter]), None):
            raise PretrainedError(
                f"{file} holds a trained head, which a new one would replace. Store it among the "
                "model's weights as score.weight and score.bias, or move it away."
            )

    source.collective.run(STEP, check)


def _files(paths: list[Path], asked: _Request, source: ModelFiles) -> tuple[Files, list[Weight]]:
    """And the weights that are to be read from them."""
    headers = read_headers(paths)
    further = (prediction_names(asked.shape, n) for n in range(MAX_PREDICTIONS))
    # Some families number them on from the decoder's layers, which have no eh_proj.
    present = (names for names in further if f"{names.get('eh_proj')}.weight" in headers)
    spare = [f"{prefix}." for names in present for prefix in names.values()]
    spare += [LM_HEAD] if asked.shape.labels else []
    spare += ["mtp."] if asked.shape.pattern else []
    weights = asked.weights
    if whole := asked.config.get(PART_OF):  # the tower's ranks read its weights
        towers = multimodal_family(whole).tower_prefixes
        headers = {key: each for key, each in headers.items() if not key.startswith(towers)}
        weights = as_in_files(whole, weights, headers)
    if asked.new_head and asked.lora and asked.lora.head:
        spare.append(_HEAD)
        weights = [weight for weight in weights if not weight.name.startswith(_HEAD)]
    elif asked.new_head:  # the files may have a trained one, whatever class their config names
        weights = [w for w in weights if not w.name.startswith(_HEAD) or w.name in headers]
    block = scale_block(asked.config)
    return Files.check(headers, weights, source.name, (*spare, *source.spare), block), weights


def _note_skipped(files: Files, name: str, *, can_predict: bool = True) -> None:
    if skipped := [each for each in files.skipped if each != LM_HEAD]:
        predicts = any(each.startswith(("mtp.", "model.layers.")) for each in skipped)
        hint = " To load layers of multi-token prediction, pass "
        hint += "megatron_config={'mtp_num_layers': 1}."
        _log.warning(
            "Skipped %s of %s, which the text model does not use.%s",
            *(listed(skipped, 2), name, hint if predicts and can_predict else ""),
        )


def _note_rounding(weights: list[Weight], files: Files, dtype: torch.dtype) -> None:
    wider = [w.name for w in weights if not w.float32 and files.dtype(w).itemsize > dtype.itemsize]
    if wider:
        _log.warning(
            "Rounded %s to %s, which is the model's dtype. To keep every bit, pass dtype='fp32'.",
            *(listed(wider, 2), dtype),
        )


def _adapt(
    view: ModelView, shards: list[Shard], asked: _Request, lora: LoraRequest, collective: Collective
) -> None:
    model, groups = view.chunks, view.groups
    seed: int = collective.step(STEP, lambda: groups.rng.initial_seed, lambda seeds: seeds[0])

    def add_and_fill() -> None:
        add_adapters(model, shards, asked.shape, Lora(lora.config, lora.nested), groups, seed)
        if files := asked.adapter_files:
            saved = [w for w in adapter_weights(asked.shape, lora.config) if w.name in files.places]
            _fill(cut(view.shards(), saved)[0], saved, files, "", show=False)
        if lora.folder:
            require_unchanged(lora.folder, lora.stamps)

    collective.run(STEP, add_and_fill)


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


def _fill_base(shards: list[Shard], asked: _Request, files: Files, label: str, show: bool) -> None:
    parts, others = cut(shards, asked.weights)
    new = "output_layer." if asked.shape.labels else ()
    # Frozen at zero are the biases that Megatron has and the model lacks.
    if unknown := {s.key for s in others if s.owner.requires_grad and not s.key.startswith(new)}:
        raise ConfigError(
            f"megatron_config adds {listed(sorted(unknown), 4)}, which the Hugging Face model has "
            "no weights for. Leave that setting out."
        )
    for shard in shards:
        if shard.padded:
            shard.tensor.zero_()
    _fill(parts, asked.weights, files, label, show=show)


def _fill(
    parts: Sequence[Shard], weights: list[Weight], files: Files, label: str, *, show: bool
) -> None:
    named = {weight.name: weight for weight in weights}
    by_file: dict[Path, list[Shard]] = {}
    for part in parts:
        by_file.setdefault(files.entry(named[part.key]).path, []).append(part)
    with progress_bar(label, sum(part.tensor.nbytes for part in parts), show=show) as advance:
        for in_file in by_file.values():
            with files.reading() as read:
                for part in in_file:
                    part.tensor.copy_(read(named[part.key], part.box))
                    advance(part.tensor.nbytes)
