"""What the layers of multi-token prediction are to predict, and how much each token counts."""

import attrs
import torch
import torch.distributed as dist
from torch import Tensor

from pgkit.collections import ProcessGroupCollection
from pgkit.training.batch import Batch
from pgkit.training.microbatch import Microbatch
from pgkit.training.options import Reduction
from pgkit.upstream.torch.copies import to_device


def with_predictions(batch: Batch, groups: ProcessGroupCollection) -> tuple[Batch, Tensor | None]:
    """Also gives what each layer's sum is divided by, as the main loss is. All members call it."""
    config, reduction = batch.chunks[0].config, batch.options.reduction
    depth = getattr(config, "mtp_num_layers", None)
    if not depth:
        return batch, None
    if reduction == "sum" and batch.options.loss_fn:
        reduction = "token_mean"  # loss_fn normalises by itself, by a number that only it knows
    targets = [
        [_targets(item.microbatch, ahead + 1, reduction) for ahead in range(depth)]
        if item.microbatch
        else []
        for item in batch.items
    ]
    totals = torch.zeros(depth, dtype=torch.float64)
    for layers in filter(None, targets):
        totals += torch.stack([weights.sum(dtype=torch.float64) for _, weights in layers])
    dist.all_reduce(totals := to_device(totals, groups.device), group=groups.dp)
    if reduction == "sum" or getattr(config, "mtp_normalize_loss_by_main_tokens", False):
        totals.fill_(batch.divisor if reduction == batch.options.reduction else batch.loss_tokens)
    items = []
    for item, layers in zip(batch.items, targets, strict=True):
        outputs, nothing = item.placement.outputs, torch.zeros_like(item.placement.index)
        own = [(outputs.pick(labels), outputs.total(weights)) for labels, weights in layers]
        items.append(attrs.evolve(item, predictions=own or [(nothing, nothing.float())] * depth))
    return attrs.evolve(batch, items=items), totals.masked_fill(totals == 0, 1).float()


def prediction_weight(config: object) -> float:
    return getattr(config, "mtp_loss_scaling_factor", 0.0) * getattr(
        config, "mtp_ce_loss_weight", 1
    )


def _targets(microbatch: Microbatch, ahead: int, reduction: Reduction) -> tuple[Tensor, Tensor]:
    labels, weights = microbatch.labels_ahead(ahead), microbatch.shifted(microbatch.weights, ahead)
    if microbatch.given.get("labels") is None:  # an output_fn needs none
        weights = weights * microbatch.shifted(microbatch.has_label, ahead + 1)
    return labels, microbatch.by_sequence(weights) if reduction == "sequence_mean" else weights
