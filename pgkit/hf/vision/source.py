"""A model of several parts seen as one Hugging Face model. Nothing here communicates."""

from typing import Any

import attrs
import torch

from pgkit.arguments import Json, as_flag
from pgkit.errors import ConfigError, listed
from pgkit.families.built import refuse_further_tokens
from pgkit.families.fields import plain_config
from pgkit.families.multimodal import text_config
from pgkit.families.weights import Weight
from pgkit.families.writing import PART_OF
from pgkit.hf.pretrained import Pretrained
from pgkit.hf.vision.weights import TOWER, tower_weights, with_tower
from pgkit.models.lora import Lora
from pgkit.models.parts import LANGUAGE, Parts
from pgkit.tensors.box import Box
from pgkit.tensors.shard import Shard
from pgkit.tensors.sketch import Sketch, sketches
from pgkit.tensors.view import ModelView
from pgkit.upstream.megatron.converted import Origin
from pgkit.upstream.megatron.wrappers import unwrap

NOTE = "pretrained"


@attrs.frozen(eq=False)
class Loaded:
    """What every rank knows of the language model, also where it has no chunk of it.

    Attributes:
        lora: PEFT's fields, if it has an adapter.
        processor: The content of each of the processor's files, on the rank that writes an export.
        base: Under an adapter, the tower's weights as they were loaded, on its ranks.
    """

    origin: Origin
    dtype: torch.dtype
    predictions: int
    lora: Json | None
    processor: dict[str, bytes] = attrs.Factory(dict)
    base: dict[str, Sketch] = attrs.Factory(dict)


def sketch_tower(tower: torch.nn.Module) -> dict[str, Sketch]:
    held = tower.state_dict()
    return sketches({key: (each, Box.whole(tuple(each.shape))) for key, each in held.items()})


def loaded_of(model: Parts) -> Loaded:
    if not isinstance(loaded := model.notes.get(NOTE), Loaded):
        raise ConfigError(
            "The model did not come from from_pretrained, so Hugging Face has no names for its "
            "encoders. Export model.language on its own ranks, and save each encoder's state_dict."
        )
    return loaded


def whole_source(
    model: Parts,
    dtype: object = None,
    hf_config: object = None,
    ignore: object = (),
    merge_lora: object = True,
) -> Pretrained:
    """As `Pretrained.of`."""
    loaded = loaded_of(model)
    origin, merges = loaded.origin, as_flag("merge_lora", merge_lora)
    if hf_config is not None:
        origin = attrs.evolve(origin, config=text_config(plain_config(hf_config)))
    lora = Lora(loaded.lora) if loaded.lora and not merges else None
    text = Pretrained.described(origin, loaded.dtype, loaded.predictions, lora, dtype, ignore)
    if (chunks := model.parts[LANGUAGE].chunks) and hf_config is None:
        refuse_further_tokens(chunks, text.architecture.vocab)
    return text if lora else with_tower(text)


def whole_shards(model: Parts, source: Pretrained) -> list[Shard]:
    """As `Pretrained.shards`, of both parts."""
    shards, language = [], model.parts[LANGUAGE]
    if language.groups is not None:
        shards += source.shards(ModelView.of(language.chunks, language.groups))
    for chunk in model.parts["vision"].chunks:
        holder: Any = unwrap(chunk)
        shards += _tower_shards(holder.encoders["vision"], source, loaded_of(model).base)
    return shards


def of_first_replicas(model: Parts, source: Pretrained, shards: list[Shard]) -> list[Shard]:
    """Those of `shards` that no earlier data-parallel rank holds too."""

    def is_first(weight: Weight) -> bool:
        in_tower = weight.runs[0].address.key.startswith(TOWER)
        groups = model.parts["vision" if in_tower else LANGUAGE].groups
        return bool(groups and (groups.expt_dp if weight.of_experts else groups.dp_cp).rank() == 0)

    names = {weight.name for weight in source.weights if is_first(weight)}
    return [shard for shard in shards if shard.key in names]


def _require_loaded_tower(
    tower: torch.nn.Module, source: Pretrained, base: dict[str, Sketch]
) -> None:
    """An adapter only names its base, so any change to the tower would be lost."""
    held, present = tower.state_dict(keep_vars=True), sketch_tower(tower)

    def is_as_loaded(key: str) -> bool:
        now, then = present[key], base.get(key)
        return then is not None and (now.agrees_with(then) or now.is_rounding_of(then))

    changed = (key for key in held if held[key].requires_grad or not is_as_loaded(key))
    if lost := [key for key in changed if not source.ignores(TOWER + key)]:
        raise ConfigError(
            f"The adapter has no place for the tower's {listed(lost, 4)}, which are trained or "
            "changed after from_pretrained. Pass merge_lora=True to save the whole model."
        )


def _tower_shards(
    tower: torch.nn.Module, source: Pretrained, base: dict[str, Sketch]
) -> list[Shard]:
    held = tower.state_dict(keep_vars=True)
    if source.lora:
        _require_loaded_tower(tower, source, base)
        return []
    weights = tower_weights(source.config[PART_OF])
    others = [TOWER + key for key in held if key not in weights]
    if unknown := [key for key in others if not source.ignores(key)]:
        raise ConfigError(
            f"The Hugging Face model has no place for {listed(unknown, 4)}. To export without it, "
            f"pass a pattern, as in ignore=[{unknown[0]!r}]."
        )
    shards = []
    for key, weight in weights.items():
        if key not in held or held[key].shape != weight.shape:
            raise ConfigError(
                f"The tower has no {key} of shape {list(weight.shape)}, as the Hugging Face config "
                "makes it. Pass hf_config= with a config that describes the model."
            )
        box, own = Box.whole(weight.shape), held[key]
        shards.append(
            Shard(weight.name, weight.shape, box, 0, own.detach(), own, (0,), padded=False)
        )
    return shards
