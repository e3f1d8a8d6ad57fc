"""One optimizer step, and its forward-only counterpart."""

import contextlib
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import attrs
import torch
import torch.distributed as dist
from megatron.core.transformer.moe.moe_utils import MoEAuxLossAutoScaler
from torch import Tensor

from pgkit._errors import ConfigError
from pgkit.collections import ProcessGroupCollection
from pgkit.collections._resolve import resolve_collection
from pgkit.mcore import stepping
from pgkit.mcore.parallel_state import clear_aux_loss_log
from pgkit.mcore.wrappers import Model, chunks_of, require_on_device, unwrap
from pgkit.training._batch import Batch, Item, agree_on_batch, raise_together
from pgkit.training._hooks import register_pre_decoder_hook
from pgkit.training._microbatch import Microbatch
from pgkit.training._offload import require_optimizer_on_device
from pgkit.training._optimizer import require_trainable, show_to_bystanders
from pgkit.training._schedule import OutputFn, run_schedule

LossFn = Callable[[Tensor, Mapping[str, Any]], Tensor]


@attrs.frozen
class StepResult:
    """What a step did. It is the same on every rank.

    Attributes:
        loss: The mean over the counted tokens of all replicas, without auxiliary losses.
        grad_norm: Before clipping. Not finite if the step was skipped.
        tokens: How many tokens were counted: the sum of their weights.
        skipped: Whether the gradients overflowed or held a NaN, so that no weight changed.
    """

    loss: float
    grad_norm: float
    tokens: float
    skipped: bool


def train_step(
    model: Model,
    optimizer: Any,
    microbatches: Iterable[Mapping[str, Any]],
    *,
    loss_fn: LossFn | None = None,
    output_fn: OutputFn | None = None,
    groups: ProcessGroupCollection | None = None,
) -> StepResult:
    """Run forward, backward and the optimizer on one global batch. All members call it.

    The loss is a mean over tokens, so it does not depend on the layout or on how the batch was cut.

    Args:
        model: Chunks in DDP.
        optimizer: From `get_optimizer`.
        microbatches: This data-parallel replica's, the same on its TP, CP and PP ranks. Their
            shapes may differ, and replicas may bring different numbers. Each is a dict of
            [batch, sequence] tensors: `input_ids` and `labels` (already shifted; -100 is not
            counted), and optionally `loss_mask`, `attention_mask` (0 on padding, which is
            removed) and `position_ids`. `cu_seqlens`, or positions that restart at 0, mark packed
            sequences. Other keys are for `loss_fn`.
        loss_fn: `loss_fn(values, microbatch)` gets each label's log-probability, whole and in the
            microbatch's shape. It returns a loss per token, or the microbatch's mean loss per
            counted token. The default is the language-model loss, `-values`.
        output_fn: `output_fn(output, labels)` turns the model's output for this rank's tokens into
            other per-token `values`, for a value head or an entropy. Logits are split over TP.
        groups: The model's collection.

    Raises:
        ConfigError: On every member, if any has a bad microbatch. The weights are untouched, as
            they are when `loss_fn` raises: then its own ranks get that error, and the rest this.
    """
    groups = resolve_collection(groups, model)
    chunks = require_trainable(model)
    require_optimizer_on_device(optimizer)
    show_to_bystanders(optimizer, chunks)
    config = chunks[0].config
    with groups.activate():
        batch = agree_on_batch(microbatches, unwrap(chunks[0]), groups, needs_labels=not output_fn)
        _check_trainable(batch, config)
        # DDP averages over replicas unless told that the loss is per token. Here they must add up.
        summed = 1 if config.calculate_per_token_loss else groups.dp_cp.size()
        outcome = torch.zeros(2, dtype=torch.float64, device=groups.device)

        def finish(microbatch: Microbatch, values: Tensor) -> Tensor:
            share = _loss_sum(microbatch, values, loss_fn) / (batch.loss_tokens or 1)
            outcome[0] += share.detach() / groups.tp_cp.size()
            return share * summed

        def weigh_auxiliary_losses(item: Item) -> None:
            share = len(item.microbatch.kept) / (batch.tokens or 1) if item.microbatch else 0.0
            MoEAuxLossAutoScaler.set_loss_scale(optimizer.get_loss_scale() * share * summed)

        for chunk in chunks:
            chunk.zero_grad_buffer()
        optimizer.zero_grad()
        clear_aux_loss_log()
        undo = stepping.undo_for_expert_biases(chunks)
        with (
            _mode(chunks, training=True),
            stepping.training_settings(chunks, optimizer),
            _recompute_reaches_every_layer(chunks),
        ):
            failure = run_schedule(chunks, batch, groups, output_fn, finish, weigh_auxiliary_losses)
        outcome[1] = failure is not None
        dist.all_reduce(outcome, group=groups._all_ranks())
        loss, failed = outcome.tolist()
        if failed:
            undo()
            raise_together(failure, groups)
        with stepping.skipping_non_finite_steps(optimizer):
            applied, grad_norm, _ = optimizer.step()
    grad_norm = math.nan if grad_norm is None else float(grad_norm)
    return StepResult(loss, grad_norm, batch.loss_tokens, skipped=not applied)


def compute_log_probs(
    model: Model,
    microbatches: Iterable[Mapping[str, Any]],
    *,
    output_fn: OutputFn | None = None,
    groups: ProcessGroupCollection | None = None,
) -> list[Tensor]:
    """Each label's log-probability, without gradients or dropout. All members call it.

    Args:
        model: Chunks, in DDP or not.
        microbatches: As in `train_step`.
        output_fn: As in `train_step`, to get other values per token.
        groups: The model's collection.

    Returns:
        On every rank, a [batch, sequence] tensor for each of its microbatches. It is 0 on padding,
            and where the label is -100.
    """
    groups = resolve_collection(groups, model)
    chunks = chunks_of(model)
    require_on_device(chunks)
    results: list[Tensor] = []

    def keep(microbatch: Microbatch, values: Tensor) -> None:
        results.append(values if output_fn else values * microbatch.has_label.to(values.device))

    # Megatron keeps scratch buffers, and training cannot reuse one made in inference mode.
    reusable = torch.inference_mode(False)
    with groups.activate(), reusable, torch.no_grad(), _mode(chunks, training=False):
        batch = agree_on_batch(microbatches, unwrap(chunks[0]), groups, needs_labels=not output_fn)
        if not batch.items:
            return []
        failure = run_schedule(chunks, batch, groups, output_fn, keep, None)
        failed = torch.tensor(float(failure is not None), device=groups.device)
        dist.all_reduce(failed, group=groups._all_ranks())
        if failed:
            raise_together(failure, groups)
        return _from_last_stage(results, groups)


def _from_last_stage(results: list[Tensor], groups: ProcessGroupCollection) -> list[Tensor]:
    last = groups.pp.size() - 1
    if last == 0:
        return results
    # Only shapes and dtypes are pickled: with Megatron imported, torch 2.16 unpickles no tensor.
    described = [[(result.shape, result.dtype) for result in results]]
    dist.broadcast_object_list(described, group=groups.pp, group_src=last)
    if groups.pp.rank() != last:
        results = [torch.empty(s, dtype=dtype, device=groups.device) for s, dtype in described[0]]
    for result in results:
        dist.broadcast(result, group=groups.pp, group_src=last)
    return results


def _loss_sum(microbatch: Microbatch, values: Tensor, loss_fn: LossFn | None) -> Tensor:
    weights = microbatch.weights.to(values.device)
    if loss_fn is None:
        loss = -values
    else:
        on_device = {
            key: value.to(values.device) if isinstance(value, Tensor) else value
            for key, value in microbatch.given.items()
        }
        if values.requires_grad:
            uncounted = (weights == 0).view(*weights.shape, *(1 for _ in values.shape[2:]))
            values.register_hook(lambda grad: grad.masked_fill(uncounted & ~grad.isfinite(), 0))
        loss = loss_fn(values, on_device)
    if not isinstance(loss, Tensor) or loss.shape not in (weights.shape, ()):
        found = list(loss.shape) if isinstance(loss, Tensor) else type(loss).__name__
        raise ConfigError(
            f"The loss is {found}. Have loss_fn return a loss per token, {list(weights.shape)}, "
            "or a scalar tensor: the microbatch's mean."
        )
    # A loss, like its gradient above, may well be NaN on a token that does not count.
    return (torch.where(weights > 0, loss, 0) * weights).sum()


def _check_trainable(batch: Batch, config: Any) -> None:
    if not batch.items:
        raise ConfigError("No rank passed a microbatch. Pass at least one.")
    if not getattr(config, "num_moe_experts", None):
        return
    if config.tensor_model_parallel_size > 1 and not config.sequence_parallel:
        raise ConfigError("Training MoE layers under TP needs sequence_parallel=True. Set it.")
    counts_tokens = "global_aux_loss" in config.moe_router_load_balancing_type
    if batch.has_fillers and (counts_tokens or config.moe_router_enable_expert_bias):
        raise ConfigError(
            "With an expert bias or global_aux_loss, routers count every token, so no rank can "
            f"idle through a microbatch. Pass {len(batch.items)} microbatches on every rank."
        )


def _recompute_reaches_every_layer(chunks: list[Any]) -> contextlib.AbstractContextManager[object]:
    """Recomputed layers get no gradient if their input needs none, as a frozen embedding's."""
    if not getattr(chunks[0].config, "recompute_granularity", None):
        return contextlib.nullcontext()
    return register_pre_decoder_hook(
        chunks, lambda _, hidden: None if hidden.requires_grad else hidden.detach().requires_grad_()
    )


@contextlib.contextmanager
def _mode(chunks: list[Any], *, training: bool) -> Iterator[None]:
    """A chunk already in this mode is left alone, with any parts that the user set apart."""
    switched = [chunk for chunk in chunks if unwrap(chunk).training != training]
    before = [(module, module.training) for chunk in switched for module in chunk.modules()]
    for chunk in switched:
        chunk.train(training)
    try:
        yield
    finally:
        for module, was_training in before:
            module.training = was_training
