"""A config.json that transformers 4 and 5 read alike."""

import contextlib
import json
from typing import Any

from pgkit._core.arguments import Json
from pgkit._core.families.family import REQUIRED
from pgkit._core.families.registry import FAMILIES

_CONTEXT = "original_max_position_embeddings"


def portable_config(config: Json, dtype: str) -> dict[str, object]:
    """`config`, with the older name beside each field that transformers 5 renamed.

    transformers 4 would pass over the new names, and silently use its defaults.
    """
    family = FAMILIES[config["model_type"]]
    known = {*REQUIRED, *family.defaults, "num_experts", "rope_scaling", "rope_parameters"}
    known |= {_CONTEXT, "pad_token_id"}
    written = {name: _typed(value) if name in known else value for name, value in config.items()}
    # They name code and weights that are not in the folder.
    written.pop("auto_map", None)
    written.pop("transformers_weights", None)
    written |= _older_rotary(written, family.defaults["max_position_embeddings"])
    for name in ("num_local_experts", "num_experts"):
        if family.experts_field and name in written:
            written[family.experts_field] = written[name]
    return written | {"architectures": [family.model_class], "dtype": dtype, "torch_dtype": dtype}


def _older_rotary(config: Json, default_context: Any) -> dict[str, object]:
    """`rope_theta` and `rope_scaling`, with what only transformers 5 would find or work out."""
    scaling = dict(config.get("rope_scaling") or config.get("rope_parameters") or {})
    older = {"rope_theta": scaling.pop("rope_theta")} if "rope_theta" in scaling else {}
    kind = scaling.get("rope_type", scaling.get("type", "default"))
    if kind == "default":
        return older
    if "type" in scaling:
        scaling["type"] = kind
    longest: float = config.get("max_position_embeddings") or default_context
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
