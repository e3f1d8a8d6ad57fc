"""Check the experts that a microbatch asks for. It needs no processes."""

import torch
from torch import Tensor

from pgkit.errors import ConfigError
from pgkit.protocols import Chunk
from pgkit.upstream.megatron.replay import FREE, moe_layers, require_replayable


def read_routed_experts(given: object, keep: Tensor, chunk: Chunk) -> Tensor | None:
    """[batch, sequence, MoE layers, top k]. A dense model, such as a critic, has none to force."""
    if given is None or not (experts := getattr(chunk.config, "num_moe_experts", None)):
        return None
    config = chunk.config
    require_replayable(chunk, "routed_experts")
    layers, top_k = moe_layers(config), config.moe_router_topk
    shapes = [(*keep.shape, count, top_k) for count in (len(layers), config.num_layers)]
    if not isinstance(given, Tensor) or given.shape not in shapes:
        found = f"shape {list(given.shape)}" if isinstance(given, Tensor) else type(given).__name__
        raise ConfigError(
            f"routed_experts is of {found}. Give a tensor of [batch, sequence, MoE layers, top k], "
            f"which is {list(shapes[0])}."
        )
    if given.is_floating_point() or given.dtype == torch.bool:
        raise ConfigError(f"routed_experts has dtype {given.dtype}. Give integers.")
    routes = given.cpu().int()
    routes = routes if routes.shape == shapes[0] else routes[:, :, layers]
    routes = routes.where(keep[..., None, None], FREE)
    ordered = routes.sort().values
    in_range = (ordered[..., 0] >= 0) & (ordered[..., -1] < experts)
    usable = (routes == FREE).all(-1) | (in_range & (ordered.diff() > 0).all(-1))
    for place in (~usable).nonzero()[:1].tolist():
        raise ConfigError(
            f"routed_experts{place} is {routes[tuple(place)].tolist()}. Give {top_k} different "
            f"experts from 0 to {experts - 1}, or -1 for all of them to let the router choose."
        )
    return routes
