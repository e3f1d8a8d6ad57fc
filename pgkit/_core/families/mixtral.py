"""Mixtral: Mistral with experts."""

import functools

from pgkit._core.families import mistral
from pgkit._core.families.family import ROUTER, Family
from pgkit._core.families.table import routed_experts

FAMILY = Family(
    "mixtral",
    "MixtralForCausalLM",
    {**mistral.FAMILY.defaults, **ROUTER}
    | {"rms_norm_eps": 1e-5, "rope_theta": 1e6, "sliding_window": None}
    | {"num_local_experts": 8, "num_experts_per_tok": 2, "router_jitter_noise": 0.0},
    window="all",
    moe=functools.partial(routed_experts, block="block_sparse_moe", names=("w1", "w3", "w2")),
    experts_field="num_local_experts",
)
