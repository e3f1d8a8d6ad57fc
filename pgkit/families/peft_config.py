"""PEFT's `LoraConfig`, as users write it and as PEFT saves it."""

import functools
import re
from collections.abc import Mapping

from pgkit.arguments import Json, truth_spelled
from pgkit.errors import ConfigError, did_you_mean
from pgkit.families.fields import config_dict
from pgkit.families.limits import MAX_LAYERS, MAX_LORA_RANK
from pgkit.families.reads import Fields

_NAMES = ("target_modules", "exclude_modules", "target_parameters", "layers_pattern")
_HONOURED = (
    *_NAMES,
    "r",
    "lora_alpha",
    "lora_dropout",
    "use_rslora",
    "init_lora_weights",
    "task_type",
    "rank_pattern",
    "alpha_pattern",
    "layers_to_transform",
    "modules_to_save",
)
_WITHOUT_EFFECT = (
    "base_model_name_or_path",
    "revision",
    "peft_version",
    "auto_mapping",
    "inference_mode",
    "megatron_core",
    "qalora_group_size",
    "runtime_config",
)
_ONLY = {"peft_type": "LORA", "bias": "none"}
_HEADS = {"score", "classifier", "pre_classifier"}  # PEFT lists all three for any classifier
_NEVER_NULL = ("r", "lora_alpha", "init_lora_weights")  # PEFT does not take null for the default
_TASKS = (None, "CAUSAL_LM", "SEQ_CLS", "TOKEN_CLS")


def read_peft_config(given: object) -> Json:
    """The fields that pgkit honours, each in its own type. Any other must be off."""
    given = given.to_dict() if hasattr(given, "to_dict") else given
    if not isinstance(given, Mapping):
        raise ConfigError(f"lora is a {type(given).__name__}. Give PEFT's fields, or a folder.")
    plain = {
        k: sorted(v) if isinstance(v, set) else getattr(v, "value", v) for k, v in given.items()
    }
    fields = Fields(config_dict(plain), "lora.")
    for name, value in fields.values.items():
        known = name in (*_HONOURED, *_WITHOUT_EFFECT) or value == _ONLY.get(name, object())
        hint = "" if known else did_you_mean(name, _HONOURED)
        if hint or not (known or not value or truth_spelled(value) is False):
            raise fields.refuse(name, f"is not supported.{hint} Leave it out.")
        if value is None and name in _NEVER_NULL:
            raise fields.refuse(name, "is not valid. Give a value, or leave it out.")
    if fields.get("task_type") not in _TASKS:
        raise fields.refuse("task_type", f"is not supported. Give one of {_TASKS[1:]}.")
    if not set(fields.items("modules_to_save")) <= _HEADS:
        raise fields.refuse(
            "modules_to_save", "is not supported. Only a head, 'score', is trained."
        )
    if (dropout := fields.number("lora_dropout", 0, zero=True)) >= 1:
        raise fields.refuse("lora_dropout", "is not valid. Give a number below 1.")
    start = fields.get("init_lora_weights")
    if start not in (None, "gaussian") and truth_spelled(start) is None:
        raise fields.refuse(
            "init_lora_weights", "is not supported. Give True, False or 'gaussian'."
        )
    layers = fields.get("layers_to_transform")
    layers = [layers] if isinstance(layers, int) else fields.items("layers_to_transform")
    if any(type(n) is not int or n >= MAX_LAYERS for n in layers) or (
        layers and isinstance(fields.get("target_modules"), str)
    ):
        raise fields.refuse(
            "layers_to_transform", "needs layer numbers, and a list of target_modules."
        )
    names = {name: _names(fields, name) for name in _NAMES}
    for pattern in names["layers_pattern"] or ():
        _expression(fields, "layers_pattern", pattern)
    if str(names["target_modules"]).lower() == "all-linear":
        names["target_modules"] = "all-linear"
    if names["target_modules"] is None and not names["target_parameters"]:
        names["target_modules"] = ["q_proj", "v_proj"]  # PEFT has a default for some families only
    return {
        "r": fields.count("r", 8, most=MAX_LORA_RANK),
        "lora_alpha": fields.number("lora_alpha", 8),
        "lora_dropout": dropout,
        "use_rslora": fields.flag("use_rslora"),
        "init_lora_weights": start
        if start == "gaussian"
        else fields.flag("init_lora_weights", True),
        "task_type": fields.get("task_type"),
        "layers_to_transform": layers or None,
        "rank_pattern": _by_pattern(fields, "rank_pattern"),
        "alpha_pattern": _by_pattern(fields, "alpha_pattern"),
        **names,
    }


def _names(fields: Fields, name: str) -> str | list[str] | None:
    value = fields.get(name)
    if isinstance(value, str) and name.endswith("modules"):
        return _expression(fields, name, value)
    names = [value] if isinstance(value, str) and name == "layers_pattern" else fields.items(name)
    if not all(isinstance(each, str) for each in names):
        raise fields.refuse(name, "is not valid. Give a list of names.")
    return None if value is None else sorted(map(str, names))


def _by_pattern(fields: Fields, name: str) -> dict[str, float]:
    if not isinstance(given := fields.get(name) or {}, dict):
        raise fields.refuse(name, "is not valid. Give a dict from patterns to numbers.")
    each = Fields(given, f"lora.{name}.")
    rank = functools.partial(each.count, most=MAX_LORA_RANK)
    read = rank if name == "rank_pattern" else each.number
    return {_expression(fields, name, pattern): read(pattern) for pattern in given}


def _expression(fields: Fields, name: str, pattern: str) -> str:
    try:
        return re.compile(pattern).pattern
    except (re.error, TypeError) as error:
        raise fields.refuse(name, f"is no regular expression: {error}. Correct it.") from error
