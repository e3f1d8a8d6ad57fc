"""What to write in place of each of `mpu`'s getters."""

import re
from collections.abc import Collection

_CP, _PARTIAL = "with_context_parallel", "partial_data_parallel"
# The words in a getter's name: its role, and how an argument changes that.
_ROLES: dict[str, tuple[str, dict[str, str]]] = {
    "tensor_model_parallel": ("tp", {}),
    "pipeline_model_parallel": ("pp", {}),
    "context_parallel": ("cp", {}),
    "data_parallel": ("dp", {_CP: "dp_cp", _PARTIAL: "intra_dp_cp"}),
    "model_parallel": ("mp", {}),
    "embedding": ("embd", {}),
    "position_embedding": ("pos_embd", {}),
    "tensor_and_context_parallel": ("tp_cp", {}),
    "tensor_and_data_parallel": ("tp_dp", {_CP: "tp_dp_cp"}),
    "amax_reduction": ("tp_dp", {_CP: "tp_dp_cp"}),
    "expert_model_parallel": ("ep", {}),
    "expert_tensor_parallel": ("expt_tp", {}),
    "expert_data_parallel": ("expt_dp", {"partial_expert_data_parallel": "intra_expt_dp"}),
    "data_modulo_expert_parallel": ("expt_dp", {}),
    "expert_tensor_and_model_parallel": ("tp_ep", {}),
    "expert_tensor_model_pipeline_parallel": ("tp_ep_pp", {}),
    "intra_distributed_optimizer_instance": ("intra_dist_opt", {}),
    "inter_distributed_optimizer_instance": ("inter_dist_opt", {}),
    "inter_expert_distributed_optimizer_instance": ("inter_expt_dist_opt", {}),
    "hierarchical_context_parallel": ("hcp", {}),
    "hybrid_data_context_parallel": ("dynamic_cp[group_size]", {}),
    "dynamic_data_context_parallel": ("dynamic_cp[group_size]", {}),
    "dynamic_tensor_data_context_parallel": ("dynamic_tp_cp[group_size]", {}),
    "gtp_weight_remat": ("gtp_remat", {}),
    "expert_gtp_weight_remat": ("expt_gtp_remat", {}),
}
_RANKS = "dist.get_process_group_ranks(groups.{0})"
_ENDINGS = {
    "group": "groups.{0}",
    "groups": "groups.{0}",
    "group_gloo": "groups.{0}_gloo",
    "world_size": "groups.{0}.size()",
    "rank": "groups.{0}.rank()",
    "global_ranks": _RANKS,
    "src_rank": f"{_RANKS}[0]",
    "first_rank": f"{_RANKS}[0]",
    "last_rank": f"{_RANKS}[-1]",
    "next_rank": f"{_RANKS}[(groups.{{0}}.rank() + 1) % groups.{{0}}.size()]",
    "prev_rank": f"{_RANKS}[groups.{{0}}.rank() - 1]",
}
_GETTER = re.compile(rf"get_({'|'.join(_ROLES)})_({'|'.join(_ENDINGS)})")
_OTHERS = {
    "initialize_model_parallel": (
        "groups = ProcessGroupCollection.create(Layout(...)), and `with groups.activate():`"
    ),
    "destroy_model_parallel": "groups.close()",
    "from_mpu": "groups",
    "groups=None": "pass groups=groups",
    "is_pipeline_first_stage": "groups.pp.rank() == 0, or a chunk's pre_process",
    "is_pipeline_last_stage": "groups.pp.rank() == groups.pp.size() - 1, or a chunk's post_process",
    "is_rank_in_embedding_group": "groups.embd is not None",
    "is_rank_in_position_embedding_group": "groups.pos_embd is not None",
    "has_separate_all_gather_group": "groups.dp_cp_ag is not None",
    "get_virtual_pipeline_model_parallel_world_size": "groups.layout.vpp",
    "get_virtual_pipeline_model_parallel_rank": "a chunk's vp_stage",
    "get_all_ranks": "groups.layout.coords(dist.get_rank())",
    "get_global_memory_buffer": "a megatron.core.utils.GlobalMemoryBuffer of your own",
    "get_global_symmetric_memory_buffer": "a GlobalSymmetricMemoryBuffer of your own, on groups.tp",
    "get_dynamic_data_context_parallel_group_map": "groups.dynamic_cp",
    "get_dynamic_tensor_data_context_parallel_group_map": "groups.dynamic_tp_cp",
    "get_valid_dynamic_context_parallel_group_sizes": "sorted(groups.dynamic_cp)",
}
UNKNOWN = "pass groups=groups, or the group itself"
# What Megatron's layers and functions take, and fall back to the globals without.
_ARGUMENTS = {
    "pg_collection": "pass pg_collection=groups",
    "tp_group": "pass tp_group=groups.tp",
    "pp_size": "pass pp_size=groups.layout.pp, vp_size=groups.layout.vpp",
}
_CALLS = {
    "model_parallel_cuda_manual_seed": "groups.rng.seed(seed)",
    "vocab_parallel_cross_entropy": "call it inside `with groups.activate():`",
}


def explicit_form(getter: str) -> str:
    if not (found := _GETTER.fullmatch(getter)):
        return _OTHERS.get(getter, UNKNOWN)
    (role, others), ending = _ROLES[found[1]], _ENDINGS[found[2]]
    named = ending if found[2] == "group_gloo" else "groups.{0}"
    remarks = [f"{flag}=True is {named.format(other)}" for flag, other in others.items()]
    if found[2] == "group_gloo":
        remarks.append('give that role {"gloo": True} in options=')
    return "; ".join([ending.format(role), *remarks])


def form_of_call(called: str, left_out: Collection[str]) -> str | None:
    """How to give groups to Megatron's `called`, or `None` if it takes none."""
    forms = (form for argument, form in _ARGUMENTS.items() if argument in left_out)
    return next(forms, _CALLS.get(called))
