"""One optimizer step, whole or in its two halves."""

from collections.abc import Iterable, Mapping

import attrs

from pgkit.collections import ProcessGroupCollection
from pgkit.collections.collective import Collective
from pgkit.collections.failures import failing_together
from pgkit.collections.resolve import collection_to_tell, resolve_collection
from pgkit.errors import ConfigError
from pgkit.models.record import require_trainable
from pgkit.protocols import LossFn, Model, Optimizer, OutputFn
from pgkit.training.agreement import agreed, stepping_on
from pgkit.training.arguments import check_optimizer
from pgkit.training.gradients import Gradients, UpdateResult, pending_in
from pgkit.training.options import Reduction, StepOptions
from pgkit.training.parts.feeding import FedModel
from pgkit.training.parts.step import add_to_parts, step_parts, update_parts
from pgkit.training.totals import BatchResult
from pgkit.upstream.megatron.wrappers import gathers_late


@attrs.frozen
class StepResult:
    """What a step did. It is the same on every rank.

    Attributes:
        loss: Reduced over all replicas, without auxiliary losses.
        grad_norm: Before clipping. Not finite if the gradients overflowed or held a NaN.
        tokens: How many tokens were counted: the sum of their weights.
        skipped: Whether the step changed no weight, buffer or optimizer state, apart from the loss
            scale. That is so if the gradients were not finite or their norm passed
            `grad_norm_skip_threshold`, or if no token was counted.
        metrics: The means, maxima and minima of what `loss_fn` returned beside its loss.
    """

    loss: float
    grad_norm: float
    tokens: float
    skipped: bool
    metrics: dict[str, float] = attrs.field(factory=dict, hash=False)


def train_step(
    model: Model | FedModel,
    optimizer: Optimizer,
    microbatches: Iterable[Mapping[str, object]],
    *,
    loss_fn: LossFn | None = None,
    output_fn: OutputFn | None = None,
    groups: ProcessGroupCollection | None = None,
    temperature: float = 1.0,
    entropy: bool = False,
    reduction: Reduction = "token_mean",
) -> StepResult:
    """Run forward, backward and the optimizer on one global batch. All members call it.

    The loss does not depend on the layout or on how the batch was cut.

    Args:
        model: Chunks in DDP, or a `MultimodalModel`.
        optimizer: From `get_optimizer`.
        microbatches: This data-parallel replica's, the same on its TP, CP and PP ranks. Their
            shapes may differ, and replicas may bring different numbers. Each is a dict of
            [batch, sequence] tensors: `input_ids` and `labels` (already shifted; -100 is not
            counted), and optionally `loss_mask`, `attention_mask` (0 on padding, which is
            removed) and `position_ids`. `cu_seqlens`, or positions that restart at 0, mark packed
            sequences. `temperature` takes the place of the keyword's, and `routed_experts` forces
            the routers' choices. A key that the model's own `forward` names is passed to it.
            Other keys are for `loss_fn`.
        loss_fn: `loss_fn(values, microbatch)` gets each label's log-probability, whole and in the
            microbatch's shape, with 0 on padding and where the label is -100. It returns a loss per
            token, one per sequence, or the microbatch's mean; or `(loss, metrics)`. The default is
            the language-model loss, `-values`.
        output_fn: `output_fn(output, labels)` turns the model's output for this rank's tokens into
            other per-token `values`, such as a value head's. Logits are split over TP.
        groups: The model's collection.
        temperature: What the logits are divided by.
        entropy: Give `loss_fn` a `TokenValues`, which also has each token's entropy.
        reduction: The mean over counted tokens; the mean over sequences of each one's mean; or the
            sum, for a `loss_fn` that normalises by itself.

    Raises:
        ConfigError: On every member, if any has a bad argument, an optimizer that is not this
            model's, something offloaded, gradients turned off or pending, or if no loss depends on
            the model. The model is untouched, as it is when `loss_fn` raises: then its own ranks
            get that error, and the rest this.
        GroupError: If the model or the optimizer raised on another rank, or a rank is lost. The
            message names the rank, and quotes its error.
    """
    options = StepOptions(loss_fn, output_fn, temperature, entropy, reduction=reduction)
    if isinstance(model, FedModel):
        done, update = step_parts(model, optimizer, microbatches, options, groups)
        return StepResult(done.loss, update.grad_norm, done.tokens, update.skipped, done.metrics)
    with (
        agreed("train_step", model, optimizer, microbatches, options, groups) as (batch, groups),
        failing_together(groups, "run train_step", is_torn=gathers_late(batch.chunks)) as work,
    ):
        gradients = Gradients(batch.chunks, optimizer)
        totals = gradients.add("run train_step", batch, groups, reduce=True)
        was_torn, work.is_torn = work.is_torn, True
        update = gradients.apply(totals)
        work.is_torn = was_torn or totals.all_came()
        done = totals.result()
    return StepResult(done.loss, update.grad_norm, done.tokens, update.skipped, done.metrics)


def forward_backward(
    model: Model | FedModel,
    optimizer: Optimizer,
    microbatches: Iterable[Mapping[str, object]],
    *,
    loss_fn: LossFn | None = None,
    output_fn: OutputFn | None = None,
    groups: ProcessGroupCollection | None = None,
    temperature: float = 1.0,
    entropy: bool = False,
    reduction: Reduction = "token_mean",
) -> BatchResult:
    """The first half of `train_step`, with the same arguments. All members call it.

    Each call normalises its own loss, and its gradients are added to those of earlier calls until
    `optimizer_step` applies them. `optimizer.zero_grad()` drops them, as does loading weights.

    Returns:
        This call's `loss`, `tokens` and `metrics`, as in `StepResult`.

    Raises:
        ConfigError: As `train_step` does. After a bad argument, the earlier calls' gradients are
            intact. After an error in `loss_fn` they are not, and the step is refused until
            `optimizer.zero_grad()`.
    """
    options = StepOptions(loss_fn, output_fn, temperature, entropy, reduction=reduction)
    if isinstance(model, FedModel):
        return add_to_parts(model, optimizer, microbatches, options, groups)
    name = "forward_backward"
    with (
        agreed(name, model, optimizer, microbatches, options, groups) as (batch, groups),
        failing_together(groups, f"run {name}", is_torn=gathers_late(batch.chunks)),
    ):
        gradients = pending_in(batch.chunks, optimizer) or Gradients(batch.chunks, optimizer)
        return gradients.add(f"run {name}", batch, groups, reduce=False).result()


def optimizer_step(
    model: Model | FedModel, optimizer: Optimizer, *, groups: ProcessGroupCollection | None = None
) -> UpdateResult:
    """Sum the gradients of `forward_backward` over ranks, and apply them. All members call it.

    Returns:
        `grad_norm` and `skipped`, as in `StepResult`.

    Raises:
        ConfigError: On every member, if any has no pending gradients, another optimizer, or
            something offloaded. The gradients stay pending.
    """
    if isinstance(model, FedModel):
        return update_parts(model, optimizer, groups)
    given, groups = groups, collection_to_tell(groups, model)
    with stepping_on(groups, model):
        with Collective.of(groups).checking("run optimizer_step"):
            resolve_collection(given, model)
            chunks = require_trainable(model)
            check_optimizer(optimizer, chunks)
            if (gradients := pending_in(chunks, optimizer)) is None:
                raise ConfigError("No gradients are pending. Call forward_backward first.")
        with failing_together(groups, "run optimizer_step", is_torn=True):
            gradients.reduce(groups)
            return gradients.apply()
