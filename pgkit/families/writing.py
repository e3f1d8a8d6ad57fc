"""A config.json that transformers 4 and 5 read alike."""

import contextlib
import json

from pgkit.arguments import Json
from pgkit.families.family import REQUIRED
from pgkit.families.fields import head_class
from pgkit.families.limits import EXPERT_COUNTS, PREDICTION_COUNTS
from pgkit.families.registry import FAMILIES

_CONTEXT = "original_max_position_embeddings"
# They name code and weights that are not in an exported folder, or are there in another form.
NOT_EXPORTED = ("auto_map", "transformers_weights", "quantization_config")
# The field in which a language model that is loaded with its tower keeps the whole model's config.
PART_OF = "pgkit_part_of"
_OTHER_PARTS = ("vision_config", "audio_config", PART_OF)


def with_predictions(config: Json, layers: int) -> Json:
    """`config`, with `layers` of multi-token prediction under each name that is read for it."""
    known = {*config, *FAMILIES[config["model_type"]].defaults}
    return config | {name: layers for name in PREDICTION_COUNTS if name in known}


def portable_config(config: Json, dtype: str, *, with_head: bool = False) -> dict[str, object]:
    """`config`, with the older name beside each field that transformers 5 renamed.

    transformers 4 would pass over the new names, and silently use its defaults.
    """
    family = FAMILIES[config["model_type"]]
    known = {
        *REQUIRED,
        *family.defaults,
        *family.only,
        *EXPERT_COUNTS,
        "rope_scaling",
        "rope_parameters",
    }
    known |= {_CONTEXT, "pad_token_id"}
    written = {name: _typed(value) if name in known else value for name, value in config.items()}
    for name in (*NOT_EXPORTED, *_OTHER_PARTS):
        written.pop(name, None)
    prepared = family.prepare({**family.defaults, **written})
    written |= _older_rotary(prepared if "rope_parameters" in written else written, prepared)
    for name in EXPERT_COUNTS:
        if family.experts_field and name in written:
            written[family.experts_field] = written[name]
    kind = head_class(config) if with_head else None
    if kind and config["model_type"].endswith("_text"):  # the plain name is the multimodal class's
        kind = f"Text{kind}"
    name = family.model_class.replace("ForCausalLM", kind or "ForCausalLM")
    return written | {"architectures": [name], "dtype": dtype, "torch_dtype": dtype}


def _older_rotary(config: Json, prepared: Json) -> dict[str, object]:
    """`rope_theta` and `rope_scaling`, with what only transformers 5 would find or work out."""
    scaling = dict(config.get("rope_scaling") or config.get("rope_parameters") or {})
    older = {"rope_theta": scaling.pop("rope_theta")} if "rope_theta" in scaling else {}
    older |= {name: scaling.pop(name) for name in ["partial_rotary_factor"] if name in scaling}
    older |= {name: config[name] for name in ["rope_local_base_freq"] if name in config}
    kind = scaling.get("rope_type", scaling.get("type", "default"))
    if kind == "default":
        return older
    if "type" in scaling:
        scaling["type"] = kind
    if "long_factor" in scaling:  # transformers 4 takes no other keys there
        kept = ("short_factor", "long_factor", "factor", "attention_factor")
        lists = {name: scaling[name] for name in kept if scaling.get(name) is not None}
        return older | {"rope_scaling": {"type": "longrope"} | lists}
    longest: float = prepared["max_position_embeddings"]
    if kind != "linear" and config.get(_CONTEXT):
        scaling[_CONTEXT] = config[_CONTEXT]
    if kind == "llama3":
        scaling.setdefault(_CONTEXT, longest)
    if kind == "yarn" and scaling.get("factor") is None:
        scaling["factor"] = longest / scaling.get(_CONTEXT, longest)
    return older | {"rope_scaling": scaling}


def _typed(value: object) -> object:
    """A config from YAML or a command line may have "1e-5" or "True" as text."""
    if isinstance(value, dict):
        return {name: _typed(item) for name, item in value.items()}
    if isinstance(value, str):
        with contextlib.suppress(ValueError):
            return json.loads(value.lower())
    return value
