"""A Hugging Face config's fields, however it was handed over."""

import json
import math
import os
import reprlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import attrs

from pgkit._core.arguments import number_spelled, truth_spelled
from pgkit._core.families.architecture import Architecture, one_of
from pgkit._core.families.family import REQUIRED, UNREAD
from pgkit._core.families.registry import FAMILIES, LOOKALIKES
from pgkit._errors import ConfigError, did_you_mean
from pgkit._ranks import divisors

CONFIG = "config.json"
MAX_JSON_BYTES = 2**26
MAX_NESTING = 16
MAX_LAYERS = 10_000


def read_json(path: Path) -> dict[str, object]:
    try:
        if path.stat().st_size > MAX_JSON_BYTES:
            raise ValueError(f"it is over {MAX_JSON_BYTES >> 20} MiB")
        content = json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise ConfigError(
            f"Cannot read {path} as JSON: {error}. Give a model as transformers saves it."
        ) from error
    if not isinstance(content, dict):
        raise ConfigError(f"{path} holds no JSON object. Give a model as transformers saves it.")
    return content


def is_present(path: Path) -> bool:
    """A file that cannot be reached, such as a broken link, is not an absent one."""
    try:
        path.lstat()
    except (FileNotFoundError, NotADirectoryError):
        return False
    return True


def config_dict(config: object) -> dict[str, object]:
    """A plain copy of a transformers config, a mapping, a config.json or its folder."""
    if isinstance(config, str | os.PathLike):
        path = Path(config).expanduser()
        config = read_json(path / CONFIG if os.path.isdir(path) else path)
    elif hasattr(config, "to_json_string"):
        config = json.loads(config.to_json_string())
    elif not isinstance(config, Mapping):
        raise ConfigError(
            f"The Hugging Face config is a {type(config).__name__}. Pass a transformers config, "
            "a dict, or the path of a config.json."
        )
    return dict(_plain(config, MAX_NESTING))


def _plain(value: object, depth: int) -> Any:
    if depth < 0:
        raise ConfigError(f"The config nests over {MAX_NESTING} levels. Pass a model's config.")
    if hasattr(value, "tolist"):  # a number or an array of NumPy's or torch's
        value = value.tolist()
    if isinstance(value, Mapping):
        return {key: _plain(item, depth - 1) for key, item in value.items()}
    if isinstance(value, Sequence) and not isinstance(value, str | bytes):
        return [_plain(item, depth - 1) for item in value]
    return value


@attrs.frozen
class Fields:
    """Typed reads of `values`, with errors that name the field."""

    values: Mapping[str, object]
    prefix: str = ""

    def get(self, name: str) -> Any:
        return self.values.get(name)

    def refuse(self, name: str, why: str) -> ConfigError:
        return ConfigError(f"{self.prefix}{name}={reprlib.repr(self.get(name))} {why}")

    def number(self, name: str, default: float | None = None, *, zero: bool = False) -> float:
        number = number_spelled(default if self.get(name) is None else self.get(name))
        if not (0 < number < math.inf or (zero and number == 0)):
            least = "of 0 or more" if zero else "above 0"
            raise self.refuse(name, f"is not valid. Give a number {least}.")
        return number

    def count(
        self, name: str, default: int | None = None, *, zero: bool = False, most: int = 2**30
    ) -> int:
        number = self.number(name, default, zero=zero)
        if not number.is_integer() or number > most:
            raise self.refuse(name, f"is not valid. Give a whole number up to {most}.")
        return int(number)

    def flag(self, name: str, default: bool = False) -> bool:
        value = default if self.get(name) is None else self.get(name)
        if (truth := truth_spelled(value)) is None:
            raise self.refuse(name, "is neither true nor false. Give one of those.")
        return truth

    def items(self, name: str) -> list[object]:
        if not isinstance(value := self.get(name) or [], list):
            raise self.refuse(name, "is not a list. Give one, or leave it out.")
        return value


def family_fields(config: object) -> Fields:
    """The fields as the family's model in transformers sees them: defaults in, the unread off."""
    given = config_dict(config)
    model_type = given.get("model_type")
    if not isinstance(model_type, str) or model_type not in FAMILIES:
        hint = "" if str(model_type).lower() in LOOKALIKES else did_you_mean(model_type, FAMILIES)
        raise Fields(given).refuse(
            "model_type", f"is not supported.{hint} The families are {', '.join(FAMILIES)}."
        )
    if missing := [name for name in REQUIRED if given.get(name) is None]:
        raise ConfigError(f"The config lacks {', '.join(missing)}. Pass a model's whole config.")
    experts = given.get("num_experts")  # Qwen3-MoE's name for it in transformers 4
    if experts is not None and given.setdefault("num_local_experts", experts) != experts:
        raise Fields(given).refuse(
            "num_local_experts", f"and num_experts={experts!r} differ. Keep one of them."
        )
    family = FAMILIES[model_type]
    unread = {name: value for name, value in UNREAD.items() if name not in family.defaults}
    return Fields({**family.defaults, **given, **unread, **family.fixed})


def read_architecture(config: object) -> Architecture:
    """From a transformers config, a dict, a config.json or its folder.

    Raises:
        ConfigError: The family is unknown, or a size is missing or invalid.
    """
    fields = family_fields(config)
    layers = fields.count("num_hidden_layers", most=MAX_LAYERS)
    hidden, heads = fields.count("hidden_size"), fields.count("num_attention_heads")
    kv_heads, ffn = fields.count("num_key_value_heads", heads), fields.count("intermediate_size")
    if heads % kv_heads:
        raise fields.refuse(
            "num_key_value_heads",
            f"does not divide num_attention_heads={heads}. Give {one_of(divisors(heads))}.",
        )
    return Architecture(
        family=fields.get("model_type"),
        layers=layers,
        hidden=hidden,
        heads=heads,
        kv_heads=kv_heads,
        head_size=fields.count("head_dim", hidden // heads),
        ffn=ffn,
        vocab=fields.count("vocab_size"),
        tied=fields.flag("tie_word_embeddings"),
        qkv_bias=fields.flag("attention_bias") or fields.flag("qkv_bias"),
        proj_bias=fields.flag("attention_bias"),
        mlp_bias=fields.flag("mlp_bias"),
        qk_norm=fields.flag("qk_norm"),
        **_experts(fields, layers, ffn),
    )


def _experts(fields: Fields, layers: int, ffn: int) -> dict[str, Any]:
    experts = fields.count("num_local_experts", zero=True)
    step, dense = fields.count("decoder_sparse_step"), fields.items("mlp_only_layers")
    if not all(type(layer) is int for layer in dense):
        raise fields.refuse("mlp_only_layers", "is not valid. List layer numbers, from 0.")
    moe_layers = tuple(sorted(set(range(step - 1, layers, step)).difference(dense)))
    if not (experts and moe_layers):
        return {}
    return {
        "experts": experts,
        "experts_per_token": fields.count("num_experts_per_tok", most=experts),
        "expert_ffn": fields.count("moe_intermediate_size", ffn),
        "moe_layers": moe_layers,
    }
