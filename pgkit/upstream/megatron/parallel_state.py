"""Megatron's global parallel state: read it, replace it, watch it. No other module imports it."""

import contextlib
import dataclasses
import inspect
import re
import sys
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from types import FrameType, FunctionType
from typing import Any

import torch.distributed as dist
from megatron.core import parallel_state as mpu
from megatron.core.models.common.embeddings import RotaryEmbedding, YarnRotaryEmbedding
from megatron.core.process_groups_config import ProcessGroupCollection as NativeCollection
from megatron.core.transformer.moe import moe_utils
from megatron.core.utils import GlobalMemoryBuffer

from pgkit.layout import Layout
from pgkit.upstream.bindings import Change, diverted, original_of
from pgkit.upstream.patches import Patch, Scope, editing, patch, under

__all__ = ["NativeCollection"]

NATIVE_ROLES = tuple(field.name for field in dataclasses.fields(NativeCollection))

# role: the global that holds its group, then any global that holds its ranks
GLOBALS_OF_ROLE = {
    "tp": ("_TENSOR_MODEL_PARALLEL_GROUP", "_TENSOR_MODEL_PARALLEL_GLOBAL_RANKS"),
    "pp": ("_PIPELINE_MODEL_PARALLEL_GROUP", "_PIPELINE_GLOBAL_RANKS"),
    "cp": ("_CONTEXT_PARALLEL_GROUP", "_CONTEXT_PARALLEL_GLOBAL_RANKS"),
    "dp": ("_DATA_PARALLEL_GROUP", "_DATA_PARALLEL_GLOBAL_RANKS"),
    "dp_cp": ("_DATA_PARALLEL_GROUP_WITH_CP", "_DATA_PARALLEL_GLOBAL_RANKS_WITH_CP"),
    "mp": ("_MODEL_PARALLEL_GROUP", "_MODEL_PARALLEL_GLOBAL_RANKS"),
    "embd": ("_EMBEDDING_GROUP", "_EMBEDDING_GLOBAL_RANKS"),
    "pos_embd": ("_POSITION_EMBEDDING_GROUP", "_POSITION_EMBEDDING_GLOBAL_RANKS"),
    "ep": ("_EXPERT_MODEL_PARALLEL_GROUP", "_EXPERT_MODEL_PARALLEL_RANKS"),
    "expt_tp": ("_EXPERT_TENSOR_PARALLEL_GROUP",),
    "expt_dp": ("_EXPERT_DATA_PARALLEL_GROUP",),
    "tp_ep": ("_EXPERT_TENSOR_AND_MODEL_PARALLEL_GROUP",),
    "tp_ep_pp": ("_EXPERT_TENSOR_MODEL_PIPELINE_PARALLEL_GROUP",),
    "tp_cp": ("_TENSOR_AND_CONTEXT_PARALLEL_GROUP",),
    "tp_dp": ("_TENSOR_AND_DATA_PARALLEL_GROUP",),
    "tp_dp_cp": ("_TENSOR_AND_DATA_PARALLEL_GROUP_WITH_CP",),
    "intra_dp_cp": ("_INTRA_PARTIAL_DATA_PARALLEL_GROUP_WITH_CP",),
    "intra_expt_dp": ("_INTRA_PARTIAL_EXPERT_DATA_PARALLEL_GROUP",),
    "intra_dist_opt": ("_INTRA_DISTRIBUTED_OPTIMIZER_INSTANCE_GROUP",),
    "inter_expt_dist_opt": ("_INTER_PARTIAL_EXPERT_DATA_PARALLEL_GROUP",),
    "inter_dist_opt": (
        "_INTER_PARTIAL_DATA_PARALLEL_GROUP_WITH_CP"
        if "inter_expt_dist_opt" in NATIVE_ROLES
        else "_INTER_PARTIAL_EXPERT_DATA_PARALLEL_GROUP",
    ),
    "hcp": ("_HIERARCHICAL_CONTEXT_PARALLEL_GROUPS",),
    "dynamic_cp": (
        "_HYBRID_DP_CP_GROUPS" if hasattr(mpu, "_HYBRID_DP_CP_GROUPS") else "_DYNAMIC_DP_CP_GROUPS",
    ),
    "dynamic_tp_cp": ("_DYNAMIC_TENSOR_DATA_CONTEXT_PARALLEL_GROUPS",),
    "dp_cp_ag": ("_DATA_PARALLEL_GROUP_WITH_CP_AG",),
    "dp_gloo": ("_DATA_PARALLEL_GROUP_GLOO",),
    "dp_cp_gloo": ("_DATA_PARALLEL_GROUP_WITH_CP_GLOO",),
    "expt_dp_gloo": ("_EXPERT_DATA_PARALLEL_GROUP_GLOO",),
    "intra_dp_cp_gloo": ("_INTRA_PARTIAL_DATA_PARALLEL_GROUP_WITH_CP_GLOO",),
    "intra_expt_dp_gloo": ("_INTRA_PARTIAL_EXPERT_DATA_PARALLEL_GROUP_GLOO",),
    "gtp_remat": ("_GTP_WEIGHT_REMAT_GROUP", "_GTP_WEIGHT_REMAT_GLOBAL_RANKS"),
    "expt_gtp_remat": ("_EXPERT_GTP_WEIGHT_REMAT_GROUP", "_EXPERT_GTP_WEIGHT_REMAT_GLOBAL_RANKS"),
    "dp_gtp_remat": ("_DATA_PARALLEL_GROUP_WITH_GTP_REMAT",),
    "dp_cp_gtp_remat": ("_DATA_PARALLEL_GROUP_WITH_CP_WITH_GTP_REMAT",),
    "expt_dp_gtp_remat": ("_EXPERT_DATA_PARALLEL_GROUP_WITH_GTP_REMAT",),
    "tp_ep_pp_with_egtp_remat": ("_EXPERT_TENSOR_MODEL_PIPELINE_PARALLEL_GROUP_WITH_EGTP",),
}
_SECOND_NAMES = {
    "_INTRA_PARTIAL_DATA_PARALLEL_GROUP_WITH_CP_WITH_GTP_REMAT": "dp_cp",
    "_INTRA_PARTIAL_EXPERT_DATA_PARALLEL_GROUP_WITH_GTP_REMAT": "expt_dp",
}
_GETTER_PREFIXES = ("get_", "is_pipeline_", "is_rank_", "has_")
_BUFFER = "_GLOBAL_MEMORY_BUFFER"
_VPP = "_VIRTUAL_PIPELINE_MODEL_PARALLEL_WORLD_SIZE"
# Every Megatron has these. Other globals come and go with its features.
_ESSENTIAL_ROLES = ("tp", "pp", "cp", "dp", "dp_cp", "mp", "embd", "ep", "expt_tp", "expt_dp")
_ESSENTIAL_NAMES = (*(GLOBALS_OF_ROLE[role][0] for role in _ESSENTIAL_ROLES), _BUFFER, _VPP)
_AUDIT = Patch(
    "getters_reporting",
    "glue",
    Scope.CALL,
    "Swaps the code of `parallel_state`'s getters inside `audit_globals`, to see who calls them.",
    adds=(".parallel_state:_pgkit_report",),
)
_destroy_model_parallel = original_of(mpu.destroy_model_parallel)

STATE_NAMES = tuple(
    name
    for name in vars(mpu)
    if re.fullmatch(r"_[A-Z][A-Z_]+", name) and not name.endswith("_CALLBACKS")
)


def off_value(role: str) -> object:
    """What Megatron holds for the role of a feature that is off."""
    return {} if role.startswith("dynamic_") else None


def snapshot() -> dict[str, object]:
    return {name: vars(mpu)[name] for name in STATE_NAMES}


def roles_in(state: Mapping[str, object]) -> dict[str, Any]:
    """The groups in a snapshot, by role."""
    return {role: state[names[0]] for role, names in GLOBALS_OF_ROLE.items() if names[0] in state}


def vpp_in(state: Mapping[str, Any]) -> int | None:
    size: int | None = state[_VPP]
    return size


def notes_on(state: Mapping[str, object]) -> dict[str, Any] | None:
    """A dict that lasts from `initialize_model_parallel` to `destroy_model_parallel`."""
    return None if state[_BUFFER] is None else vars(state[_BUFFER]).setdefault("_pgkit", {})


def without_notes(state: Mapping[str, object]) -> dict[str, object]:
    return {**state, _BUFFER: None}


def state_for(roles: Mapping[str, Any], vpp: int | None) -> dict[str, object]:
    """What `initialize_model_parallel` would have left in the globals, given these groups."""
    state: dict[str, object] = {name: {} for name in STATE_NAMES if name.endswith("_CP_GROUPS")}
    for role, (group_name, *rank_names) in GLOBALS_OF_ROLE.items():
        if (group := roles.get(role)) is not None:
            state[group_name] = group
            state |= {name: dist.get_process_group_ranks(group) for name in rank_names}
    for name, role in _SECOND_NAMES.items():
        plain, sharded = roles.get(role), roles.get(f"{role}_gtp_remat")
        state[name] = roles.get(f"intra_{role}") if sharded in (plain, None) else sharded
    for role, (name, *_) in GLOBALS_OF_ROLE.items():
        group = roles.get(role.removesuffix("_gloo")) if role.endswith("_gloo") else None
        if group is not None and "gloo" in dist.get_backend_config(group):
            state.setdefault(name, group)
    state |= {_VPP: vpp, "_VIRTUAL_PIPELINE_MODEL_PARALLEL_RANK": 0 if vpp else None}
    return {name: state.get(name) for name in STATE_NAMES}


@patch("glue", Scope.COLLECTION, *under(".parallel_state:", *_ESSENTIAL_NAMES))
def global_groups(state: Mapping[str, object]) -> list[Change]:
    """Swaps in the collection's groups for all of `parallel_state`'s globals, which Megatron reads,
    with a scratch buffer and a log of auxiliary losses of its own."""
    return [(mpu, {**state, _BUFFER: GlobalMemoryBuffer()}), _own_aux_loss_log()]


def _own_aux_loss_log() -> Change:
    # The log holds process groups, and is sized for the first model that writes to it.
    if hasattr(moe_utils, "get_moe_metrics_tracker"):
        from megatron.core.transformer.moe import moe_logging

        return moe_logging, {"_MOE_METRICS_TRACKER": moe_logging.MoEMetricsTracker()}
    return moe_utils, {"_MOE_LAYER_WISE_LOGGING_TRACKER": {}}


def clear_aux_loss_log() -> None:
    if hasattr(moe_utils, "get_moe_metrics_tracker"):
        moe_utils.get_moe_metrics_tracker().metrics.clear()
    else:
        moe_utils.get_moe_layer_wise_logging_tracker().clear()


@editing("glue", Scope.CALL)
def drop_cached_groups() -> None:
    """Clears, when a collection closes, the cache that keeps rotary embeddings and their group
    alive before 0.21."""
    for embedding in (RotaryEmbedding, YarnRotaryEmbedding):
        if hasattr(embedding.forward, "cache_clear"):
            embedding.forward.cache_clear()


def is_initialized() -> bool:
    return bool(mpu.is_initialized())


def initialize_signature() -> inspect.Signature:
    return inspect.signature(mpu.initialize_model_parallel)


@patch(
    "glue",
    Scope.REPLACE_MPU,
    *under(".parallel_state:", "initialize_model_parallel", "destroy_model_parallel"),
    uses=(".parallel_state:_global_process_group_list",),
)
def initializing_a_collection(
    initialize: Callable[..., object], destroy: Callable[[], None]
) -> list[Change]:
    """Has these functions make and close a collection. Their code is swapped, which also reaches
    imports by name."""
    return [
        diverted(mpu.initialize_model_parallel, initialize),
        diverted(mpu.destroy_model_parallel, destroy),
    ]


def take_overrides() -> dict[str, object]:
    """What the `set_*` functions have set, which lasts until `destroy_model_parallel`."""
    taken = {name: value for name, value in snapshot().items() if name.startswith("_MPU_")}
    vars(mpu).update(dict.fromkeys(taken))
    return taken


ONE_VIRTUAL_STAGE: dict[str, object] = {
    "_VIRTUAL_PIPELINE_MODEL_PARALLEL_WORLD_SIZE": 1,
    "_VIRTUAL_PIPELINE_MODEL_PARALLEL_RANK": 0,
}


def finish_initializing(
    overrides: Mapping[str, object], groups: Iterable[dist.ProcessGroup], layout: Layout
) -> None:
    """Set, for an active collection, what only `initialize_model_parallel` would have set."""
    vars(mpu).update(overrides, _global_process_group_list=[None, *groups])
    if "_WEIGHT_REPLICA_RANK_SETS" in STATE_NAMES:
        mpu._WEIGHT_REPLICA_RANK_SETS = list(map(list, layout.groups("dp_cp")))


def destroy_all_but(groups: Collection[dist.ProcessGroup]) -> None:
    """Megatron's own clean-up. It would destroy `groups` while other ranks still read them."""
    listed, twins = mpu._global_process_group_list, snapshot()
    mpu._global_process_group_list = listed and [group for group in listed if group not in groups]
    twins = {
        name: group for name, group in twins.items() if name.endswith("_GLOO") and group in groups
    }
    vars(mpu).update(dict.fromkeys(twins))
    try:
        _destroy_model_parallel()
    except BaseException:
        vars(mpu).update(twins, _global_process_group_list=listed)
        raise


def _relay(*args: object, **kwargs: object) -> object:
    # This body runs in place of a getter's, so its globals are those of Megatron's module.
    return globals()["_pgkit_report"](*args, **kwargs)


@contextlib.contextmanager
def getters_reporting(note: Callable[[str, FrameType], None]) -> Iterator[None]:
    """Call `note(getter, caller)`. Swapping a getter's code also reaches imports by name."""
    getters: dict[str, FunctionType] = {}
    for name, value in vars(mpu).items():
        if name.startswith(_GETTER_PREFIXES) and name != "get_nccl_options":
            getter = inspect.unwrap(value)
            if isinstance(getter, FunctionType) and getter.__globals__ is vars(mpu):
                getters[name] = getter
    originals = {name: original_of(getter) for name, getter in getters.items()}

    def report(*args: object, **kwargs: object) -> object:
        name, caller = sys._getframe(1).f_code.co_name, sys._getframe(2)
        while caller.f_back and caller.f_code is getattr(vars(mpu)[name], "__code__", None):
            caller = caller.f_back  # a decorator's wrapper
        if caller.f_globals is not vars(mpu):
            note(name, caller)
        return originals[name](*args, **kwargs)

    with _AUDIT.apply((mpu, {"_pgkit_report": report})):
        for name, getter in getters.items():
            getter.__code__ = _relay.__code__.replace(co_name=name)
        try:
            yield
        finally:
            for name, getter in getters.items():
                getter.__code__ = originals[name].__code__
