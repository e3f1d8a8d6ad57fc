"""A config.json that transformers 4 and 5 read alike."""

import contextlib
import json
from collections.abc import Mapping
from typing import Any

from pgkit.families.table import FAMILIES, REQUIRED


def portable_config(config: Mapping[str, Any], dtype: str) -> dict[str, Any]:
    """`config`, with the older name beside each field that transformers 5 renamed.

    transformers 4 would pass over the new names, and silently use its defaults.
    """
    family = FAMILIES[config["model_type"]]
    known = {*REQUIRED, *family.defaults, "num_experts", "rope_scaling", "rope_parameters"}
    written = {name: _typed(value) if name in known else value for name, value in config.items()}
    written.pop("auto_map", None)  # it names code that is not in the folder
    if (rope := written.get("rope_parameters")) and not written.get("rope_scaling"):
        scaling = {name: value for name, value in rope.items() if name != "rope_theta"}
        if "rope_theta" in rope:
            written["rope_theta"] = rope["rope_theta"]
        if scaling.get("rope_type", scaling.get("type", "default")) != "default":
            written["rope_scaling"] = scaling
    if "num_local_experts" in written and config["model_type"] == "qwen3_moe":
        written["num_experts"] = written["num_local_experts"]
    return written | {"architectures": [family.model_class], "dtype": dtype, "torch_dtype": dtype}


def _typed(value: Any) -> Any:
    """A config from YAML or a command line may have "1e-5" or "True" as text."""
    if isinstance(value, dict):
        return {name: _typed(item) for name, item in value.items()}
    if isinstance(value, str):
        with contextlib.suppress(ValueError):
            return json.loads(value.lower())
    return value
