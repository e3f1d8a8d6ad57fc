"""Mixtral: Mistral with experts."""

from pgkit.families import mistral
from pgkit.families.family import ROUTER, Family

_NAMES = {"mlp.": "block_sparse_moe.", "gate_proj": "w1", "up_proj": "w3", "down_proj": "w2"}
FAMILY = Family(
    "mixtral",
    "MixtralForCausalLM",
    {**mistral.FAMILY.defaults, **ROUTER}
    | {"rms_norm_eps": 1e-5, "rope_theta": 1e6, "sliding_window": None}
    | {"num_local_experts": 8, "num_experts_per_tok": 2, "router_jitter_noise": 0.0},
    window="all",
    weights=lambda model, rows: (row.renamed(_NAMES) for row in rows),
    experts_field="num_local_experts",
)
