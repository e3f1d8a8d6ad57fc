"""The arguments of `initialize_model_parallel` as a layout and options."""

import logging
from collections.abc import Callable, Mapping
from typing import Any

from pgkit.collections.options import ROLE_NAMES, read_yaml
from pgkit.errors import ConfigError, LayoutError
from pgkit.layout import Layout
from pgkit.layout.megatron_names import SETTING_NAMED
from pgkit.upstream.megatron.versions import MEGATRON

_SIZES = (*SETTING_NAMED, "order")  # Layout.from_config reads these
_STAGES = {"get_embedding_ranks": "embd_stages", "get_position_embedding_ranks": "pos_embd_stages"}
KNOWN_ARGUMENTS = (
    *_SIZES,
    *_STAGES,
    "rank_offset",
    "local_world_size",
    "distributed_timeout_minutes",
    "pipeline_model_parallel_comm_backend",
    "nccl_communicator_config_path",
    "high_priority_stream_groups",
    "use_sharp",
    "sharp_enabled_group",
    "create_gloo_process_groups",
    "create_all_gather_group",
    "create_separate_param_all_gather_groups",
)
_SHARP_ROLES = {"dp": "dp_cp", "dp_replica": "inter_ep_dp"}
_GLOO_TWINS = ("dp", "dp_cp", "intra_dp_cp", "ep_dp", "intra_ep_dp")

_log = logging.getLogger("pgkit")


def layout_for(arguments: Mapping[str, Any], world_size: int) -> Layout:
    size = arguments.get("local_world_size") or world_size
    sizes = Layout.from_config({name: arguments.get(name) for name in _SIZES}, size)
    first = arguments.get("rank_offset", 0)
    settings = sizes.to_dict() | {"ranks": range(first, first + size)}
    placed = Layout.from_dict(settings)
    if MEGATRON == (0, 19):
        _require_later_placement(placed)
    for name, setting in _STAGES.items():
        if arguments[name] is not None:
            settings[setting] = _stages(placed, name, arguments[name])
    return Layout.from_dict(settings)


def _require_later_placement(layout: Layout) -> None:
    """Megatron 0.19 puts `gtp_remat` after `tp`. Later ones, and `Layout`, put it after `cp`."""
    order = layout.order.split("-")
    first, last = sorted(map(order.index, ("tp", "cp")))
    between = [axis for axis in order[first + 1 : last + 1] if axis != "ep"]
    if layout.gtp_remat > 1 and any(getattr(layout, axis) > 1 for axis in between):
        raise LayoutError(
            f"With gtp_remat_size={layout.gtp_remat}, cp={layout.cp} and order={layout.order!r}, "
            "megatron-core 0.19 places ranks in a way that pgkit does not have. Use 0.20 or later."
        )


def _stages(layout: Layout, name: str, choose: Callable[[list[int]], list[int]]) -> list[int]:
    """The pipeline stages whose ranks `choose` picks. They must be the same in every pipeline."""
    found = set()
    for pipeline in layout.groups("pp"):
        if not (chosen := set(choose(list(pipeline)))) <= set(pipeline):
            raise LayoutError(f"{name} gives {chosen} for the pipeline {pipeline}. Choose from it.")
        found.add(tuple(stage for stage, rank in enumerate(pipeline) if rank in chosen))
    if len(found) > 1:
        raise LayoutError(f"{name} chooses stages {sorted(found)} by pipeline. Choose the same.")
    return list(found.pop())


def options_for(arguments: Mapping[str, Any], layout: Layout) -> dict[str, dict[str, object]]:
    """The `options` for `create`. Roles have Megatron's names, as in its YAML file."""
    path = arguments["nccl_communicator_config_path"]
    written = {} if path is None else read_yaml(path)
    if not (isinstance(written, dict) and all(isinstance(v, dict) for v in written.values())):
        raise ConfigError(f"{path} does not map groups to their options. Make it do so.")
    options = {name: dict(own) for name, own in written.items()}

    def give(role: str, **more: object) -> None:
        options.setdefault(role, {}).update(more)

    for role in arguments["high_priority_stream_groups"] or ():
        give(role, high_priority=True)
    for role in [role for role in options if role not in ROLE_NAMES]:
        _log.warning("NCCL options are given for %r, which is no group. They are not used.", role)
        del options[role]
    give("pp", backend=arguments["pipeline_model_parallel_comm_backend"])
    if sharp := _sharp_role(arguments["use_sharp"], arguments["sharp_enabled_group"], layout):
        give(sharp, sharp=True)
    for role in _GLOO_TWINS:
        give(role, gloo=arguments["create_gloo_process_groups"])
    give("dp_cp", all_gather=arguments.get("create_all_gather_group"))
    if arguments.get("create_separate_param_all_gather_groups"):
        give("intra_dp_cp", all_gather=True)
        give("intra_ep_dp", all_gather=layout.ep > 1)
    return options


def _sharp_role(use_sharp: bool, group: str | None, layout: Layout) -> str | None:
    if group is None:
        return _SHARP_ROLES["dp"] if use_sharp else None
    if not use_sharp or group not in _SHARP_ROLES:
        raise ConfigError(
            f"sharp_enabled_group={group!r} with {use_sharp=} cannot be used. Set use_sharp=True, "
            "and give 'dp' or 'dp_replica'."
        )
    if group == "dp_replica" and layout.expt_optimizer_instances == 1:
        raise ConfigError("sharp_enabled_group='dp_replica' needs several optimizer instances.")
    return _SHARP_ROLES[group]
