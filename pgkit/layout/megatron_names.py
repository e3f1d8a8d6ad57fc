"""Read a layout's settings from under Megatron's names for them."""

from collections.abc import Mapping
from typing import Any

from pgkit.errors import LayoutError, did_you_mean
from pgkit.layout.checks import flag, unquoted
from pgkit.layout.ranks import whole_number

# The names in its configs, in its command line, and among `initialize_model_parallel`'s arguments.
SETTING_NAMED = {
    "tensor_model_parallel_size": "tp",
    "pipeline_model_parallel_size": "pp",
    "virtual_pipeline_model_parallel_size": "vpp",
    "num_virtual_stages_per_pipeline_rank": "vpp",
    "context_parallel_size": "cp",
    "expert_model_parallel_size": "ep",
    "expert_tensor_parallel_size": "expt_tp",
    "num_distributed_optimizer_instances": "optimizer_instances",
    "expert_num_distributed_optimizer_instances": "expt_optimizer_instances",
    "hierarchical_context_parallel_sizes": "hcp",
    "hybrid_context_parallel": "dynamic_cp",
    "dynamic_context_parallel": "dynamic_cp",
    "min_dynamic_context_parallel_size": "min_dynamic_cp",
    "gtp_remat_size": "gtp_remat",
    "gtp_weight_remat_size": "gtp_remat",
    "expert_gtp_remat_size": "expt_gtp_remat",
    "expert_gtp_weight_remat_size": "expt_gtp_remat",
    "gtp_remat_num_sequence_shards": "gtp_sequence_shards",
}
# Megatron works sizes out of these when it validates a config, and puts them under a name above.
_UNRESOLVED = {
    "num_layers_per_virtual_pipeline_stage": "virtual_pipeline_model_parallel_size",
    "pipeline_model_parallel_layout": "virtual_pipeline_model_parallel_size",
    "tensor_parallel_num_weight_shards": "gtp_weight_remat_size",
    "expert_tensor_parallel_num_weight_shards": "expert_gtp_weight_remat_size",
    "tensor_parallel_num_sequence_shards": "gtp_weight_remat_size",
}
_OTHERS = ("world_size", "data_parallel_size", "order", "use_tp_pp_dp_mapping")
_SHORT_NAMES = {short: name for name, short in reversed(SETTING_NAMED.items())}


def settings_in(config: object, world_size: int | None) -> dict[str, Any]:
    """Arguments for `Layout.from_dict`."""
    held = _values_in(config)
    settings: dict[str, Any] = {}
    for name, setting in SETTING_NAMED.items():
        value = unquoted(setting, held.get(name))
        # Where Megatron has two names, the one that is not used holds its default.
        if value is not None and value is not False and settings.get(setting, 1) == 1:
            settings[setting] = value
    if not flag("dynamic_cp", settings.get("dynamic_cp", False)):
        settings.pop("min_dynamic_cp", None)
    if flag("use_tp_pp_dp_mapping", unquoted("", held.get("use_tp_pp_dp_mapping") or False)):
        settings["order"] = "tp-cp-ep-pp-dp"
    if held.get("order"):
        settings["order"] = held["order"]
    settings["world_size"] = held.get("world_size") if world_size is None else world_size
    if settings["world_size"] is None and held.get("data_parallel_size"):
        size = whole_number("data_parallel_size", unquoted("", held["data_parallel_size"]))
        for axis in ("tp", "pp", "cp"):
            size *= whole_number(axis, settings.get(axis, 1))
        remat, shards = (
            whole_number(name, settings.get(name, 1))
            for name in ("gtp_remat", "gtp_sequence_shards")
        )
        settings["world_size"] = size * remat // shards
    return settings


def _values_in(config: object) -> dict[str, object]:
    names = (*SETTING_NAMED, *_UNRESOLVED, *_OTHERS)
    if isinstance(config, Mapping):
        held = {name: config[name] for name in names if name in config}
        for key in config:
            _refuse_misspelling(key, held)
        for key, inner in config.items():
            if isinstance(inner, Mapping) and not _has_sizes(held) and _has_sizes(inner):
                raise LayoutError(f"The config's sizes are under {key!r}. Pass config[{key!r}].")
    else:
        held = {name: getattr(config, name) for name in names if hasattr(config, name)}
        if not _has_sizes(held):
            raise LayoutError(
                f"The config is a {type(config).__name__}, which has no "
                "tensor_model_parallel_size. Pass a Megatron config, its args, or a dict."
            )
    for name, result in _UNRESOLVED.items():
        # Only Megatron's own validation can find that there are no virtual stages.
        validated = (
            not isinstance(config, Mapping) or name != "num_layers_per_virtual_pipeline_stage"
        )
        stated = (result in held if validated else held.get(result)) or held.get(
            "num_virtual_stages_per_pipeline_rank"
        )
        if held.get(name) is not None and not stated:
            raise LayoutError(
                f"The config has {name}={held[name]!r}, from which Megatron works out {result} "
                "later. Give that too, or pass the config once Megatron has validated it."
            )
    return held


def _has_sizes(section: Mapping[str, object]) -> bool:
    return not SETTING_NAMED.keys().isdisjoint(section)


def _refuse_misspelling(key: object, held: Mapping[str, object]) -> None:
    """Refuse a key that looks like a size. If it were ignored, that size would silently be 1."""
    if (short := str(key).removesuffix("_size")) in _SHORT_NAMES and key not in SETTING_NAMED:
        raise LayoutError(
            f"The config has {key!r}, which Megatron calls {_SHORT_NAMES[short]!r}. Rename it, or "
            "use Layout.from_dict()."
        )
    if key not in held and (hint := did_you_mean(key, SETTING_NAMED.keys() - held.keys())):
        raise LayoutError(f"The config has {key!r}, which is not one of Megatron's sizes.{hint}")
