"""PEFT's names on a multimodal model, whose text layers lie deeper than a text model's. Pure."""

import re
from collections.abc import Collection

from pgkit.arguments import Json
from pgkit.errors import ConfigError
from pgkit.families.architecture import Architecture
from pgkit.families.peft_targets import (
    PREFIX,
    TEXT_ROOT,
    Target,
    matches_pattern,
    rooted,
    targets_of,
)

_NESTED_ROOT = "model.language_model."
_OLDER_NESTED_ROOT = "language_model.model."  # before transformers 4.52
# From such a multimodal folder AutoModelForCausalLM builds only the text model.
_ALSO_BUILT_ALONE = ("qwen3_5_text", "qwen3_5_moe_text")
_PATTERNS = ("rank_pattern", "alpha_pattern")

_Summary = list[tuple[str, int, float]]  # each target's name, rank and alpha


def in_multimodal(name: str) -> str:
    """What a text model's module is called in the multimodal model that it is a part of."""
    return re.sub(rf"^({re.escape(PREFIX)})?model\.", r"\g<0>language_model.", name)


def root_of_saved(tensor_names: Collection[str]) -> str:
    """Where the text layers lay in the model that a saved adapter was made for."""
    for root in (_NESTED_ROOT, _OLDER_NESTED_ROOT):
        if any(name.startswith(PREFIX + root) for name in tensor_names):
            return root
    return TEXT_ROOT


def root_in_multimodal(model: Architecture, config: Json) -> str:
    """Where the text layers lie in the class that transformers builds from a multimodal folder.

    Of two such classes it is the whole model's, unless `config` has names of the text model's.
    """
    if model.family not in _ALSO_BUILT_ALONE or "language_model" in str(config):
        return _NESTED_ROOT
    return (
        _NESTED_ROOT if _found(model, config, _NESTED_ROOT) == _found(model, config) else TEXT_ROOT
    )


def is_for_whole_model(model: Architecture, root: str) -> bool:
    """Whether an adapter with this root, on a multimodal folder, is saved under nested names."""
    return root != TEXT_ROOT or model.family not in _ALSO_BUILT_ALONE


def for_text_model(model: Architecture, config: Json, root: str) -> Json:
    """PEFT's fields for the same adapters on the text model alone, changed only where need be."""
    if root == TEXT_ROOT:
        return config
    meant = targets_of(model, config, root)
    _refuse_patterns_of_text_model(meant, config, root)
    selected = config | _selection(meant, "")
    for fields in (config, selected):
        if _found(model, fields) == _summary(meant):
            return fields
    return selected | _patterns(meant, config)


def for_multimodal_model(model: Architecture, config: Json) -> Json:
    """The reverse. It names every target, since short names match the vision tower too."""
    targets = targets_of(model, config)
    return config | _selection(targets, _NESTED_ROOT) | _patterns(targets, config)


def _refuse_patterns_of_text_model(targets: list[Target], config: Json, root: str) -> None:
    for field in _PATTERNS:
        for pattern in config[field]:
            if any(matches_pattern(pattern, rooted(target.name, root)) for target in targets):
                continue
            if name := next((t.name for t in targets if matches_pattern(pattern, t.name)), None):
                raise ConfigError(
                    f"lora.{field} has {pattern!r}, which PEFT would pass over: in this multimodal "
                    f"model, {name} is {rooted(name, root)}. Use that name, or drop the entry."
                )


def _found(model: Architecture, config: Json, root: str = TEXT_ROOT) -> _Summary | None:
    try:
        return _summary(targets_of(model, config, root))
    except ConfigError:
        return None


def _summary(targets: list[Target]) -> _Summary:
    return [(target.name, target.rank, target.alpha) for target in targets]


def _selection(targets: list[Target], root: str) -> Json:
    def names(*, parameters: bool) -> list[str]:
        return [rooted(each.name, root) for each in targets if each.parameter == parameters]

    return {
        "target_modules": names(parameters=False),
        "target_parameters": names(parameters=True) or None,
        "exclude_modules": None,
        "layers_to_transform": None,
        "layers_pattern": None,
    }


def _patterns(targets: list[Target], config: Json) -> Json:
    """A pattern matches the end of a name, so these hold wherever the text layers lie."""
    by_ending = {re.escape(rooted(target.name, "")): target for target in targets}
    return {
        "rank_pattern": {end: t.rank for end, t in by_ending.items() if t.rank != config["r"]},
        "alpha_pattern": {
            end: t.alpha for end, t in by_ending.items() if t.alpha != config["lora_alpha"]
        },
    }
