"""A Hugging Face config's fields, however it was handed over."""

import json
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import attrs

from pgkit.arguments import Json
from pgkit.errors import ConfigError, did_you_mean
from pgkit.families.architecture import Architecture, kinds_of_layers, one_of
from pgkit.families.family import REQUIRED, UNREAD, rows_of_layer
from pgkit.families.limits import EXPERT_COUNTS, MAX_LAYERS, MAX_SIZE, refuse_absurd_sizes
from pgkit.families.reads import Fields
from pgkit.families.registry import FAMILIES, LOOKALIKES, SAME_AS, WITH_TOWER_ONLY
from pgkit.layout.ranks import divisors

CONFIG = "config.json"
MAX_JSON_BYTES = 2**26
MAX_NESTING = 16
HEADS = ("ForSequenceClassification", "ForTokenClassification")
# What a multimodal config says of the whole model.
_OF_THE_WHOLE = ("architectures", "id2label", "label2id", "tie_word_embeddings")
_OF_THE_WHOLE_UNLESS_OWN = ("dtype", "torch_dtype", "quantization_config", "eos_token_id")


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
    """A plain copy of a transformers config, a mapping, a config.json or its folder.

    Of a multimodal model, it is the config of the text part.
    """
    return _text_part(plain_config(config))


def plain_config(config: object) -> dict[str, object]:
    """As `config_dict`, but of the whole model."""
    if isinstance(config, str | os.PathLike):
        path = Path(config).expanduser()
        config = read_json(path / CONFIG if os.path.isdir(path) else path)
    elif hasattr(config, "to_json_string"):
        # Under transformers 5, `rope_scaling = None` empties these, and takes the base with it.
        emptied = getattr(config, "rope_parameters", {}) is None
        config = json.loads(config.to_json_string()) | ({"rope_parameters": {}} if emptied else {})
    elif not isinstance(config, Mapping):
        raise ConfigError(
            f"The Hugging Face config is a {type(config).__name__}. Pass a transformers config, "
            "a dict, or the path of a config.json."
        )
    return dict(_plain(config, MAX_NESTING))


def _text_part(config: Json) -> Json:
    text = config.get("text_config")
    if isinstance(text, dict) and str(text.get("model_type")) in {*FAMILIES, *SAME_AS}:
        own = {name for name, value in text.items() if value is not None}
        outer = (*_OF_THE_WHOLE, *(name for name in _OF_THE_WHOLE_UNLESS_OWN if name not in own))
        config = text | {name: config[name] for name in outer if config.get(name) is not None}
    same = SAME_AS.get(str(config.get("model_type")))
    return config | {"model_type": same} if same else config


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


def family_fields(config: object) -> Fields:
    """The fields as the family's model in transformers sees them: defaults in, the unread off."""
    given = config_dict(config)
    model_type = given.get("model_type")
    if not isinstance(model_type, str) or model_type not in FAMILIES:
        hint = "" if str(model_type).lower() in LOOKALIKES else did_you_mean(model_type, FAMILIES)
        if model_type in WITH_TOWER_ONLY:
            hint = " It loads only with its vision tower, by from_pretrained(vision=True)."
        raise Fields(given).refuse(
            "model_type", f"is not supported.{hint} The families are {', '.join(FAMILIES)}."
        )
    family = FAMILIES[model_type]
    if missing := [name for name in REQUIRED if given.get(name, family.defaults.get(name)) is None]:
        raise ConfigError(f"The config lacks {', '.join(missing)}. Pass a model's whole config.")
    for name in (name for name in EXPERT_COUNTS if given.get(name) is not None):
        if given.setdefault("num_local_experts", given[name]) != given[name]:
            raise Fields(given).refuse(
                "num_local_experts", f"and {name}={given[name]!r} differ. Keep one of them."
            )
    unread = {name: value for name, value in UNREAD.items() if name not in family.defaults}
    return Fields({**family.prepare({**family.defaults, **given}), **unread, **family.fixed})


def read_architecture(config: object) -> Architecture:
    """From a transformers config, a dict, a config.json or its folder.

    Raises:
        ConfigError: The family is unknown, or a size is missing or invalid.
    """
    fields = family_fields(config)
    layers = fields.count("num_hidden_layers", most=MAX_LAYERS)
    refuse_absurd_sizes(Fields(config_dict(config)), layers)
    refuse_absurd_sizes(fields, layers)  # with the family's defaults
    hidden, heads = fields.count("hidden_size"), fields.count("num_attention_heads")
    kv_heads, ffn = fields.count("num_key_value_heads", heads), fields.count("intermediate_size")
    if heads % kv_heads:
        raise fields.refuse(
            "num_key_value_heads",
            f"does not divide num_attention_heads={heads}. Give {one_of(divisors(heads))}.",
        )
    family = FAMILIES[fields.get("model_type")]
    model = Architecture(
        family=family.model_type,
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
        linear_layers=_linear_layers(fields, layers) if family.linear_attention else (),
        pattern=fields.get("hybrid_layer_pattern", ""),
        own_sizes=tuple(
            (name, fields.count(name, 0, zero=True, most=MAX_SIZE)) for name in family.sizes
        ),
        **_experts(fields, layers, ffn),
        **_head(fields),
    )
    rows = (
        row
        for kind in dict.fromkeys(kinds_of_layers(model))
        for row in rows_of_layer(family, model, kind)
    )
    cuts = {
        row.parts[0].name: row.shape()[row.split] // (1 + row.gated)
        for row in rows
        if row.split is not None and not row.per_expert
    }
    if model.linear_layers:
        cuts = {name: model.size(name) for name in family.linear_heads} | cuts
    return attrs.evolve(model, cuts=tuple(cuts.items()))


def _linear_layers(fields: Fields, layers: int) -> tuple[int, ...]:
    if not (kinds := fields.items("layer_types")):
        return tuple(n for n in range(layers) if (n + 1) % fields.count("full_attention_interval"))
    if len(kinds) != layers or any(k not in ("linear_attention", "full_attention") for k in kinds):
        raise fields.refuse(
            "layer_types", f"is not valid. Give {layers} of linear_attention and full_attention."
        )
    return tuple(number for number, kind in enumerate(kinds) if kind == "linear_attention")


def head_class(config: Mapping[str, object]) -> str | None:
    """The one of `HEADS` that the config's `architectures` ends in."""
    names = config.get("architectures")
    name = str(names[0]) if isinstance(names, list) and names else ""
    return next(filter(name.endswith, HEADS), None)


def _head(fields: Fields) -> dict[str, Any]:
    if not (kind := head_class(fields.values)):
        return {}
    named = fields.get("id2label")
    return {
        "labels": len(named)
        if isinstance(named, dict) and named
        else fields.count("num_labels", 2),
        "head_bias": "Token" in kind and fields.flag("token_classification_bias", True),
    }


def _experts(fields: Fields, layers: int, ffn: int) -> dict[str, Any]:
    experts = fields.count("num_local_experts", zero=True)
    step, dense = fields.count("decoder_sparse_step"), fields.items("mlp_only_layers")
    if not all(type(layer) is int for layer in dense):
        raise fields.refuse("mlp_only_layers", "is not valid. List layer numbers, from 0.")
    dense = [*dense, *range(fields.count("first_k_dense_replace", 0, zero=True))]
    moe_layers = tuple(sorted(set(range(step - 1, layers, step)).difference(dense)))
    if not (experts and moe_layers):
        return {}
    width, shared = fields.count("moe_intermediate_size", ffn), "shared_expert_intermediate_size"
    gated = fields.count(shared, 0, zero=True)
    plain = fields.count(f"moe_{shared}", 0, zero=True)
    return {
        "experts": experts,
        "experts_per_token": fields.count("num_experts_per_tok", most=experts),
        "expert_ffn": width,
        "shared_ffn": gated or plain or width * fields.count("n_shared_experts", 0, zero=True),
        "shared_gate": bool(gated),
        "expert_bias": fields.get("scoring_func") == "sigmoid",
        "moe_layers": moe_layers,
    }
