"""`from_pretrained` for a language model together with its vision tower."""

import logging
from collections.abc import Callable
from pathlib import Path
from typing import Any

import attrs
import torch
import torch.distributed as dist

from pgkit.arguments import Json, as_flag
from pgkit.collections import ModuleGroups, ProcessGroupCollection
from pgkit.collections.collective import Collective
from pgkit.collections.resolve import resolve_collection
from pgkit.errors import ConfigError, LayoutError, PgkitError, listed
from pgkit.families.architecture import check_layout
from pgkit.families.extra import extra
from pgkit.families.fields import CONFIG, plain_config, read_architecture
from pgkit.families.multimodal import multimodal_family, text_config
from pgkit.families.writing import PART_OF
from pgkit.hf.errors import PretrainedError
from pgkit.hf.files import Files, read_headers, scale_block
from pgkit.hf.source import ModelFiles
from pgkit.hf.vision.joining import Joint, read_joint
from pgkit.hf.vision.processor import PROCESSOR_FILES
from pgkit.hf.vision.source import NOTE, Loaded, sketch_tower
from pgkit.hf.vision.towers import build_tower, tower_shapes
from pgkit.hf.vision.weights import tower_weights
from pgkit.models.lora import lora_of
from pgkit.models.parts import members_of_all
from pgkit.models.record import record_of
from pgkit.tensors.box import Box
from pgkit.training import Encoder, MultimodalModel, convert_config, wrap_model
from pgkit.upstream.megatron.wrappers import unwrap

_log = logging.getLogger("pgkit.hf")
STEP = "load a model with its vision tower"
_MODULES = ["language", "vision"]


def load_whole(
    load_text: Callable[..., Any],
    name_or_path: object,
    groups: ModuleGroups | ProcessGroupCollection | None,
    vision: object,
    options: dict[str, Any],
) -> MultimodalModel:
    """`load_text` is `from_pretrained`, and `options` are its other arguments."""
    groups = groups if isinstance(groups, ModuleGroups) else resolve_collection(groups)
    collective = Collective(members_of_all(groups), PretrainedError, PgkitError)
    collective.begin(STEP, lambda: _check_arguments(groups, vision, options))
    wraps = as_flag("wrap_with_ddp", options["wrap_with_ddp"], absent=True)
    if isinstance(groups, ModuleGroups):
        own, layout = groups["language"], groups.layouts["language"]
        has_tower = groups["vision"] is not None
    else:
        own, layout, has_tower = groups, groups.layout, True
    source = ModelFiles.find(name_or_path, options["revision"], collective)
    needed = collective.step(STEP, lambda: options["hf_config"] is None, any)
    config_file = source.required(CONFIG) if needed else None

    def read_request() -> tuple[Json, Joint]:
        given = options["hf_config"]
        text = text_config(plain_config(config_file if given is None else given))
        joint = read_joint(text)
        check_layout(read_architecture(text), layout)
        if own is not None:  # it refuses before any download
            convert_config(text, options["megatron_config"], groups=own)
        tower_shapes(text[PART_OF])
        return text, joint

    text, joint = collective.run(STEP, read_request)
    collective.agree_on(STEP, {"the model's config": text, "wrap_with_ddp": wraps})
    paths = source.weight_files(text.get("transformers_weights"))
    files = collective.run(STEP, lambda: _tower_files(paths, text, source))
    found = {name: path for name in PROCESSOR_FILES if (path := source.file(name))}
    writes = dist.get_rank() == layout.ranks[0]
    if writes and files.skipped:
        skipped = listed(files.skipped, 2)
        _log.warning("Skipped %s of %s, which the tower does not use.", skipped, source.name)
    processor = collective.run(
        STEP, lambda: {name: path.read_bytes() for name, path in found.items() if writes}
    )

    def load_language() -> list[Any] | None:
        if own is None:
            return None
        fixed = {"hf_config": text, "revision": source.revision, "wrap_with_ddp": False}
        chunks: list[Any] = load_text(name_or_path, groups=own, **options | fixed)
        with own.activate():
            for chunk in chunks:
                joint.adapt(unwrap(chunk))
        return chunks

    language = collective.run(STEP, load_language)
    loaded: Loaded = collective.step(
        STEP,
        lambda: _described(language[0]) if language and writes else None,
        lambda described: next(each for each in described if each),
    )
    tower = collective.run(STEP, lambda: _tower(text, files, loaded) if has_tower else None)
    source.require_unchanged()
    encoder = Encoder(tower, joint.media, after_layers=joint.after_layers)
    model = MultimodalModel(language, {"vision": encoder}, groups=groups)
    model.token_inputs.append(joint.token_inputs)
    base = sketch_tower(tower) if loaded.lora and tower is not None else {}
    model.notes[NOTE] = attrs.evolve(loaded, processor=processor, base=base)
    if wraps:
        wrap_model(model, ddp_config=options["ddp_config"])
    return model


def _check_arguments(groups: object, vision: object, options: dict[str, Any]) -> None:
    extra("safetensors")
    as_flag("wrap_with_ddp", options["wrap_with_ddp"], absent=True)
    if vision is not None and vision is not True:
        raise ConfigError(
            f"{vision=} is not valid here. Give True for the whole model. For the language model "
            "alone, leave it out and pass one collection as groups=."
        )
    if options["head"] is not None:
        raise ConfigError(
            f"head={options['head']!r} is not supported with a vision tower. Leave it out."
        )
    if isinstance(groups, ModuleGroups) and list(groups) != _MODULES:
        raise LayoutError(f"The modules are named {list(groups)}. Name them {_MODULES}.")


def _tower_files(paths: list[Path], text: Json, source: ModelFiles) -> Files:
    whole, name = text[PART_OF], source.name
    prefixes = multimodal_family(whole).tower_prefixes
    headers = {key: each for key, each in read_headers(paths).items() if key.startswith(prefixes)}
    weights = list(tower_weights(whole).values())
    files = Files.check(headers, weights, name, source.spare, scale_block(text))
    if twice := [key for key, places in files.places.items() if len(places) > 1]:
        raise PretrainedError(f"{name} has {listed(twice, 4)} under two names. Remove one of each.")
    return files


def _described(chunk: Any) -> Loaded:
    config, origin, lora = unwrap(chunk).config, record_of(chunk).origin, lora_of([chunk])
    assert origin is not None
    return Loaded(
        origin, config.params_dtype, config.mtp_num_layers or 0, lora.config if lora else None
    )


def _tower(text: Json, files: Files, loaded: Loaded) -> torch.nn.Module:
    tower = build_tower(text[PART_OF], loaded.dtype)
    held = tower.state_dict()
    with files.reading() as read:
        for key, weight in tower_weights(text[PART_OF]).items():
            held[key].copy_(read(weight, Box.whole(weight.shape)))
    return tower.requires_grad_(False) if loaded.lora else tower
