"""Settings that only choose a kernel. Where it is absent, plain torch gives the same result."""

import logging
from importlib.util import find_spec

import torch
import torch.distributed as dist

from pgkit.arguments import Json, truth_spelled
from pgkit.emulation.engine.supply import engine_runs_on

_log = logging.getLogger("pgkit.verl")
_OF_TRANSFORMER_ENGINE = (
    "apply_rope_fusion",
    "moe_permute_fusion",
    "moe_router_fusion",
    "persist_layer_norm",
)


def without_absent_kernels(fields: Json, device: torch.device) -> Json:
    def has(package: str) -> bool:
        return device.type == "cuda" and find_spec(package) is not None

    absent = [] if engine_runs_on(device) else list(_OF_TRANSFORMER_ENGINE)
    absent += [] if has("fused_weight_gradient_mlp_cuda") else ["gradient_accumulation_fusion"]
    absent += [] if has("deep_ep") else ["moe_enable_deepep"]
    changed: Json = {name: False for name in absent if truth_spelled(fields.get(name))}
    if fields.get("moe_token_dispatcher_type") == "flex" and not has("deep_ep"):
        changed["moe_token_dispatcher_type"] = "alltoall"
    if changed and dist.get_rank() == 0:
        _log.warning("Some kernels are not installed, so pgkit's engine sets %s.", changed)
    return fields | changed
