"""One optimizer step, and its forward-only counterpart."""

import contextlib
import math
from collections.abc import Iterable, Iterator, Mapping

import attrs
import torch
import torch.distributed as dist
from torch import Tensor

from pgkit._core.arguments import require_functions
from pgkit._core.collective import Collective, gather
from pgkit._core.compat.megatron import stepping
from pgkit._core.compat.megatron.buffers import SavedBuffers, keeping_largest_logits
from pgkit._core.compat.megatron.parallel_state import clear_aux_loss_log
from pgkit._core.compat.megatron.routers import Routers
from pgkit._core.compat.megatron.wrappers import unwrap
from pgkit._core.groups.collection import members_of
from pgkit._core.groups.resolve import collection_to_tell
from pgkit._core.model import extensions_of, require_trainable, state_modules
from pgkit._core.protocols import Chunk, LossFn, Model, Optimizer, OutputFn
from pgkit._errors import ConfigError
from pgkit.collections import ProcessGroupCollection
from pgkit.training._arguments import check_optimizer, runnable_chunks
from pgkit.training._batch import Batch, ForwardPass, agree_on_batch, read_microbatches
from pgkit.training._hooks import register_pre_decoder_hook
from pgkit.training._microbatch import Microbatch, drop_non_finite_grads
from pgkit.training._refusals import check_steppable
from pgkit.training._schedule import own_padding, run_schedule

_TRAIN, _RUN = "run train_step", "run compute_log_probs"


@attrs.frozen
class StepResult:
    """What a step did. It is the same on every rank.

    Attributes:
        loss: The mean over the counted tokens of all replicas, without auxiliary losses.
        grad_norm: Before clipping. Not finite if the gradients overflowed or held a NaN.
        tokens: How many tokens were counted: the sum of their weights.
        skipped: Whether the step changed no weight, buffer or optimizer state, apart from the loss
            scale. That is so if the gradients were not finite or their norm passed
            `grad_norm_skip_threshold`, or if no token was counted.
    """

    loss: float
    grad_norm: float
    tokens: float
    skipped: bool


def train_step(
    model: Model,
    optimizer: Optimizer,
    microbatches: Iterable[Mapping[str, object]],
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
            microbatch's shape, with 0 on padding and where the label is -100. It returns a loss per
            token, or the microbatch's mean loss per counted token. The default is the
            language-model loss, `-values`.
        output_fn: `output_fn(output, labels)` turns the model's output for this rank's tokens into
            other per-token `values`, for a value head or an entropy. Logits are split over TP.
        groups: The model's collection.

    Raises:
        ConfigError: On every member, if any has a bad argument, an optimizer that is not this
            model's, something offloaded or gradients turned off, or if no loss depends on the
            model. The model is untouched, as it is when `loss_fn` raises: then its own ranks get
            that error, and the rest this.
    """
    has_grad = torch.is_grad_enabled() and not torch.is_inference_mode_enabled()
    given, groups = groups, collection_to_tell(groups, model)

    def check() -> tuple[list[Chunk], list[Microbatch]]:
        if not has_grad:
            raise ConfigError(
                "train_step was called under torch.no_grad() or torch.inference_mode(), "
                "so there would be no gradients. Call it outside, or use compute_log_probs."
            )
        chunks = require_trainable(runnable_chunks(model, given, output_fn))
        check_steppable(chunks[0])
        require_functions(loss_fn=loss_fn)
        own = read_microbatches(microbatches, chunks, needs_labels=output_fn is None)
        check_optimizer(optimizer, chunks)
        for extension in extensions_of(chunks):
            extension.watch(optimizer)
        return chunks, own

    # In inference mode, gloo could not tell the others of an error.
    with torch.inference_mode(False), groups.activate():
        batch = agree_on_batch(_TRAIN, check, groups, has_output_fn=output_fn is not None)
        _check_trainable(batch, has_output_fn=output_fn is not None)
        return _step(optimizer, batch, groups, loss_fn, output_fn)


def compute_log_probs(
    model: Model,
    microbatches: Iterable[Mapping[str, object]],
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
            and where the label is -100, with an `output_fn` too.

    Raises:
        ConfigError: On every member, if any has a bad argument or an offloaded model.
    """
    results: list[Tensor] = []

    def keep(_: Microbatch, values: Tensor) -> None:
        results.append(values)

    def check() -> tuple[list[Chunk], list[Microbatch]]:
        chunks = runnable_chunks(model, given, output_fn)
        return chunks, read_microbatches(microbatches, chunks, needs_labels=output_fn is None)

    given, groups = groups, collection_to_tell(groups, model)
    # Megatron keeps scratch buffers, and training cannot reuse one made in inference mode.
    with torch.inference_mode(False), torch.no_grad(), groups.activate():
        batch = agree_on_batch(_RUN, check, groups, has_output_fn=output_fn is not None)
        if not batch.items:
            return []
        with _mode(batch.chunks, training=False), keeping_largest_logits(batch.chunks):
            failure = run_schedule(batch, groups, output_fn, keep, None).failure
        _raise_on_all(_RUN, failure, groups)
        return _from_last_stage(results, groups)


def _raise_on_all(step: str, failure: Exception | None, groups: ProcessGroupCollection) -> None:
    with Collective.of(groups).checking(step):
        if failure:
            raise failure


def _step(
    optimizer: Optimizer,
    batch: Batch,
    groups: ProcessGroupCollection,
    loss_fn: LossFn | None,
    output_fn: OutputFn | None,
) -> StepResult:
    routers = Routers(batch.chunks)
    routers.keep_in_float32()
    buffers = SavedBuffers(batch.chunks, apart=state_modules(batch.chunks))
    routers.reset_counts()
    try:
        loss = _forward_backward(optimizer, batch, groups, loss_fn, output_fn, routers)
    except BaseException:
        buffers.restore()
        raise
    applied = False
    grad_norm: float | None = 0.0
    if batch.loss_tokens:  # or else only weight decay and momentum would move the weights
        with stepping.skipping_non_finite_steps(optimizer):
            applied, grad_norm, _ = optimizer.step()
    if not applied:
        buffers.restore()
    grad_norm = math.nan if grad_norm is None else float(grad_norm)
    return StepResult(loss, grad_norm, batch.loss_tokens, skipped=not applied)


def _forward_backward(
    optimizer: Optimizer,
    batch: Batch,
    groups: ProcessGroupCollection,
    loss_fn: LossFn | None,
    output_fn: OutputFn | None,
    routers: Routers,
) -> float:
    """Leave the gradients in DDP's buffers, and give the loss."""
    chunks, config = batch.chunks, batch.chunks[0].config
    # DDP averages over replicas unless told that the loss is per token. Here they must add up.
    summed = 1 if config.calculate_per_token_loss else groups.dp_cp.size()
    own_loss = torch.zeros((), dtype=torch.float64, device=groups.device)

    def finish(microbatch: Microbatch, values: Tensor) -> Tensor:
        share = _loss_sum(microbatch, values, loss_fn) / (batch.loss_tokens or 1)
        own_loss.add_(share.detach() / groups.tp_cp.size())
        return share * summed

    def weigh_auxiliary_losses(item: ForwardPass) -> None:
        scale = optimizer.get_loss_scale() * (item.tokens / (batch.tokens or 1)) * summed
        routed = int((~own_padding(item, config, groups)).sum())
        routers.begin_pass(scale, routed, item.tokens / groups.tp_cp.size())

    for chunk in chunks:
        chunk.zero_grad_buffer()
    optimizer.zero_grad()
    clear_aux_loss_log()
    with (
        _mode(chunks, training=True),
        stepping.training_settings(chunks, optimizer),
        routers.bindings(),
        _recompute_reaches_every_layer(chunks),
    ):
        met = run_schedule(batch, groups, output_fn, finish, weigh_auxiliary_losses)
    totals = own_loss.new_tensor([0, met.failure is not None, met.attached, met.detached])
    totals[0] = own_loss
    dist.all_reduce(totals, group=members_of(groups).group())
    loss, failed, attached, detached = totals.tolist()
    if failed:
        _raise_on_all(_TRAIN, met.failure, groups)
    if detached and not attached:
        raise ConfigError(
            "No microbatch's loss depends on a trainable parameter, so only weight decay and "
            "momentum would move the weights. Look in loss_fn and output_fn for .detach(), .item() "
            "or torch.no_grad(). To count no token, pass a loss_mask of zeros."
        )
    return float(loss)


def _from_last_stage(results: list[Tensor], groups: ProcessGroupCollection) -> list[Tensor]:
    last = groups.pp.size() - 1
    if last == 0:
        return results
    own = [(result.shape, result.dtype) for result in results]
    *_, described = gather(own, groups.pp).values()
    if groups.pp.rank() == last:
        results = [result.to(groups.device).contiguous() for result in results]
    else:
        results = [torch.empty(s, dtype=dtype, device=groups.device) for s, dtype in described]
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
        drop_non_finite_grads(values, microbatch.weights == 0)
        loss = loss_fn(values, on_device)
    if not isinstance(loss, Tensor) or loss.shape not in (weights.shape, ()):
        found = list(loss.shape) if isinstance(loss, Tensor) else type(loss).__name__
        raise ConfigError(
            f"The loss is {found}. Have loss_fn return a loss per token, {list(weights.shape)}, "
            "or a scalar tensor: the microbatch's mean."
        )
    # A loss, like its gradient above, may well be NaN on a token that does not count.
    return (torch.where(weights > 0, loss, 0) * weights).sum()


def _check_trainable(batch: Batch, *, has_output_fn: bool) -> None:
    config = batch.chunks[0].config
    if not batch.items:
        raise ConfigError("No rank passed a microbatch. Pass at least one.")
    if getattr(config, "mtp_num_layers", None) and (has_output_fn or not batch.is_uniform):
        raise ConfigError(
            f"mtp_num_layers={config.mtp_num_layers} has a loss that is right only without an "
            "output_fn, and for microbatches of one size and number on every replica, with no "
            "mask, padding or packing. Pass such microbatches, or leave it out."
        )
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
    if batch.has_empty and counts_tokens:
        raise ConfigError(
            "A microbatch's attention_mask is all zeros, and global_aux_loss would count its "
            "padding as tokens. Give every microbatch a token."
        )


def _recompute_reaches_every_layer(
    chunks: list[Chunk],
) -> contextlib.AbstractContextManager[object]:
    """Recomputed layers get no gradient if their input needs none, as a frozen embedding's."""
    if not getattr(chunks[0].config, "recompute_granularity", None):
        return contextlib.nullcontext()
    return register_pre_decoder_hook(
        chunks, lambda _, hidden: None if hidden.requires_grad else hidden.detach().requires_grad_()
    )


@contextlib.contextmanager
def _mode(chunks: list[Chunk], *, training: bool) -> Iterator[None]:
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
