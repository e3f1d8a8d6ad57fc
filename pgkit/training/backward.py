"""Run a batch forward and backward, and leave its gradients in DDP's buffers."""

import contextlib

import torch
from torch import Tensor

from pgkit.collections import ProcessGroupCollection
from pgkit.protocols import Chunk, Config, Optimizer
from pgkit.training.batch import Batch, ForwardPass
from pgkit.training.hooks import register_pre_decoder_hook
from pgkit.training.loss import loss_sum
from pgkit.training.metrics import Metrics
from pgkit.training.microbatch import Microbatch
from pgkit.training.modes import in_mode
from pgkit.training.prediction import prediction_weight, with_predictions
from pgkit.training.routers import Routers
from pgkit.training.routes import Routes, routed_copies, routed_here
from pgkit.training.schedule import run_schedule
from pgkit.training.totals import Totals
from pgkit.upstream.megatron import stepping


def replicas_summed(config: Config, groups: ProcessGroupCollection) -> int:
    """What each loss is multiplied by. DDP averages over replicas unless told that the loss is per
    token, and here they must add up."""
    return 1 if config.calculate_per_token_loss else groups.dp_cp.size()


class _Losses:
    """Weighs each of this rank's losses so that the sum of all ranks' gradients is right."""

    def __init__(
        self,
        batch: Batch,
        optimizer: Optimizer,
        groups: ProcessGroupCollection,
        routers: Routers,
        prediction_divisors: Tensor | None,
    ) -> None:
        self._batch, self._optimizer, self._groups = batch, optimizer, groups
        self._routers, self._prediction_divisors = routers, prediction_divisors
        self._config = batch.chunks[0].config
        self._summed = replicas_summed(self._config, groups)
        self.total = torch.zeros((), dtype=torch.float64, device=groups.device)
        self.metrics, self.predicted = Metrics(), Metrics()

    def finish(self, microbatch: Microbatch, values: Tensor) -> Tensor:
        share = (
            loss_sum(microbatch, values, self._batch.options, self.metrics) / self._batch.divisor
        )
        self.total.add_(share.detach() / self._groups.tp_cp.size())
        return share * self._summed

    def weigh_prediction(self, sums: Tensor) -> Tensor:
        assert self._prediction_divisors is not None
        loss = (sums / self._prediction_divisors).mean()
        self.predicted.add("mtp_loss", "step", loss / self._groups.tp.size(), 0.0)
        return loss * (prediction_weight(self._config) * self._summed)

    def before_pass(self, item: ForwardPass) -> None:
        share = item.tokens / (self._batch.tokens or 1)
        scale = self._optimizer.get_loss_scale() * share * self._summed
        copies = routed_copies(item, self._config, self._groups) if self._routers else None
        if copies:
            routed = len(copies.slots)
        else:
            is_padding = routed_here(item.placement.is_padding, self._config, self._groups)
            routed = int((~is_padding).sum())
        mean = item.tokens / self._groups.tp_cp.size()
        self._routers.begin_pass(scale, routed, mean, copies, all_idle=item.all_idle)


def run_backward(
    call: str,
    batch: Batch,
    optimizer: Optimizer,
    groups: ProcessGroupCollection,
    routers: Routers,
    *,
    reduce: bool,
) -> Totals:
    """Without `reduce`, each rank keeps its own gradients, so that more can be added to them."""
    (batch, divisors), chunks = with_predictions(batch, groups), batch.chunks
    losses = _Losses(batch, optimizer, groups, routers, divisors)
    with (
        in_mode(chunks, training=True),
        stepping.training_settings(chunks, optimizer, reduce=reduce),
        routers.bindings(shares=batch.shares),
        _recompute_reaches_every_layer(chunks),
    ):
        met = run_schedule(batch, groups, losses.finish, Routes(batch, groups), losses)
    tables = losses.predicted.tables(groups)
    if groups.tp_cp.rank() == 0:  # a replica's TP and CP ranks all call loss_fn, on the same values
        tables |= losses.metrics.tables(groups)
    return Totals(call, groups, losses.total, batch.loss_tokens, met, tables)


def _recompute_reaches_every_layer(
    chunks: list[Chunk],
) -> contextlib.AbstractContextManager[object]:
    """Recomputed layers get no gradient if their input needs none, as a frozen embedding's."""
    if not getattr(chunks[0].config, "recompute_granularity", None):
        return contextlib.nullcontext()

    def needing_gradient(_chunk: Chunk, hidden: Tensor) -> Tensor | None:
        return None if hidden.requires_grad else hidden.detach().requires_grad_()

    vars(needing_gradient)["shares_prefixes"] = True
    return register_pre_decoder_hook(chunks, needing_gradient)
