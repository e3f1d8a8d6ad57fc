"""The families that pgkit knows."""

from importlib import import_module

from pgkit.errors import ConfigError
from pgkit.families.family import Family

BUILT_IN = (
    "llama",
    "mistral",
    "qwen2",
    "mimo",
    "qwen3",
    "mixtral",
    "qwen3_moe",
    "qwen2_moe",
    "olmoe",
    "deepseek_v3",
    "glm4_moe",
    "glm4_moe_lite",
    "gpt_oss",
    "gemma3_text",
    "nemotron_h",
    "phi3",
    "smollm3",
    "qwen3_next",
    "qwen3_5_text",
    "qwen3_5_moe_text",
)
FAMILIES: dict[str, Family] = {
    name: import_module(f"{__package__}.{name}").FAMILY for name in BUILT_IN
}
SAME_AS = {"kimi_k2": "deepseek_v3"}
WITH_TOWER_ONLY = ("qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe")
# Other models, whose names are one letter from a family's.
LOOKALIKES = ("llava", "llada", "llasa", "mimi", "olmo")


def register_family(family: Family) -> None:
    """Let pgkit load, train, reshard and export models of `family`. Call it on every rank.

    A family of your own that has the same `model_type` is replaced.

    Raises:
        ConfigError: It is no `Family`, or pgkit has that `model_type` already.
    """
    if not isinstance(family, Family):
        raise ConfigError(f"family is a {type(family).__name__}. Give a pgkit.hf.Family.")
    if family.model_type in (*BUILT_IN, *SAME_AS):
        raise ConfigError(f"model_type={family.model_type!r} is pgkit's own. Give another name.")
    if not callable(family.window) and family.window not in ("none", "all"):
        raise ConfigError(f"window={family.window!r} is unknown. Give 'none', 'all' or a function.")
    if not (family.layers is None or isinstance(family.layers, str) or callable(family.layers)):
        raise ConfigError(f"layers={family.layers!r} is not a function. Give one, or its path.")
    FAMILIES[family.model_type] = family
