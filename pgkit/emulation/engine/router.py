"""The router's fused functions: its choice of experts, and its auxiliary loss."""

import enum

import torch
from torch import Tensor
from torch.nn.functional import softplus

from pgkit.emulation.engine.base import refuse, widened

_TINY = 1e-20


class RoutingMapFormat(enum.IntEnum):
    BYTEMAP = 0
    BITMAP_U8 = 1


def fused_topk_with_score_function(
    logits: Tensor,
    topk: int,
    use_pre_softmax: bool,
    num_groups: int | None,
    group_topk: int | None,
    scaling_factor: float | None,
    score_function: str,
    expert_bias: Tensor | None,
    routing_map_format: RoutingMapFormat = RoutingMapFormat.BYTEMAP,
    topk_indices: Tensor | None = None,
    qb_histogram: Tensor | None = None,
    qb_bin_bounds: Tensor | None = None,
    qb_histogram_mode: str | None = None,
) -> tuple[Tensor, Tensor]:
    """Every expert's probability, and a mask of the chosen or `topk_indices` filled with them."""
    refuse(
        "the fused router", qb_histogram=qb_histogram, routing_map_format=bool(routing_map_format)
    )
    if logits.dtype == torch.float64:
        raise ValueError("Transformer Engine's fused router cannot run in float64.")
    softmax = score_function == "softmax"
    if softmax and expert_bias is not None:
        raise ValueError("Transformer Engine's fused router takes no expert_bias with softmax.")
    scores = widened(logits) if softmax and not use_pre_softmax else _scores(logits, score_function)
    ranking = scores.detach() if expert_bias is None else scores.detach() + expert_bias
    if num_groups and group_topk:
        groups = ranking.unflatten(-1, (num_groups, -1))
        best = groups.topk(topk // group_topk).values.sum(-1).topk(group_topk).indices
        ranking = groups.masked_fill(~_mask(groups[..., 0], best)[..., None], -torch.inf).flatten(
            -2
        )
    chosen = ranking.topk(topk).indices
    probs = scores.gather(-1, chosen)
    if softmax and not use_pre_softmax:
        probs = probs.softmax(-1)
    elif not softmax and topk > 1:
        probs = probs / (probs.sum(-1, keepdim=True) + _TINY)
    probs = torch.zeros_like(scores).scatter(-1, chosen, probs * (scaling_factor or 1))
    routing = _mask(scores, chosen) if topk_indices is None else topk_indices.copy_(chosen)
    return probs.to(logits.dtype), routing


def fused_compute_score_for_moe_aux_loss(
    logits: Tensor,
    topk: int,
    score_function: str,
    routing_map_format: RoutingMapFormat = RoutingMapFormat.BYTEMAP,
) -> tuple[Tensor, Tensor]:
    refuse("the fused router", routing_map_format=bool(routing_map_format))
    scores = _scores(logits, score_function)
    if score_function != "softmax":
        scores = scores / (scores.sum(-1, keepdim=True) + _TINY)
    return _mask(scores, scores.topk(topk).indices), scores


def fused_moe_aux_loss(
    probs: Tensor,
    tokens_per_expert: Tensor,
    total_num_tokens: int | Tensor,
    num_experts: int,
    topk: int,
    coeff: float,
    deterministic: bool = False,
) -> Tensor:
    mean_probs = widened(probs).sum(0) / total_num_tokens
    shares = tokens_per_expert / (topk * total_num_tokens)
    return (coeff * num_experts * (mean_probs * shares).sum()).to(probs.dtype)


def _scores(logits: Tensor, function: str) -> Tensor:
    if function == "softmax":
        return widened(logits).softmax(-1)
    if function == "sigmoid":
        return widened(logits).sigmoid()
    if function == "sqrtsoftplus":
        return softplus(widened(logits)).sqrt()
    raise ValueError(f"score_function={function!r} is unknown.")


def _mask(like: Tensor, chosen: Tensor) -> Tensor:
    return torch.zeros_like(like, dtype=torch.bool).scatter(-1, chosen, True)
