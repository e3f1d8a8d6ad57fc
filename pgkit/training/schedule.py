"""Run a batch through Megatron's own pipeline schedules."""

import collections
import contextlib
from collections.abc import Callable, Iterator
from typing import Protocol

import attrs
import torch
import torch.distributed as dist
from megatron.core.packed_seq_params import PackedSeqParams
from megatron.core.pipeline_parallel import get_forward_backward_func
from megatron.core.tensor_parallel import reduce_from_tensor_model_parallel_region
from torch import Tensor

from pgkit.collections import ProcessGroupCollection
from pgkit.collections.backends import backend_of
from pgkit.collections.collection import members_of
from pgkit.errors import ConfigError
from pgkit.models.heads import feeding_head_its_dtype
from pgkit.models.layers.attention import number_samples
from pgkit.models.layers.tree import mark_as_tree
from pgkit.models.record import record_of
from pgkit.protocols import Chunk, OutputFn
from pgkit.training.batch import Batch, ForwardPass
from pgkit.training.fast_paths.fewer_calls import fewer_calls
from pgkit.training.head import Head
from pgkit.training.microbatch import Microbatch, drop_non_finite_grads
from pgkit.training.model_inputs import model_inputs
from pgkit.training.options import head_values
from pgkit.training.placement import Placement
from pgkit.training.routers import giving_routers
from pgkit.training.routes import Routes, routed_here
from pgkit.training.sharing.layers import feeding_hooks_and_head, taking_trees
from pgkit.training.sharing.watching import HookWatch
from pgkit.upstream.megatron.language_models import is_hybrid
from pgkit.upstream.megatron.pipeline import communicator_for, schedule_settings, sends_on_the_world
from pgkit.upstream.megatron.wrappers import unwrap
from pgkit.upstream.torch.copies import to_device


class _PeerFailedError(Exception):
    pass


@attrs.define
class Outcome:
    """What this rank met. Only the last stage has a loss.

    Attributes:
        failure: The first exception from `finish` or `output_fn`, or about a hook.
        attached: How many microbatches with counted tokens have a loss that depends on the model.
        detached: How many have one that does not.
    """

    failure: Exception | None = None
    attached: int = 0
    detached: int = 0

    def fail(self, error: Exception) -> None:
        self.failure = self.failure or error


class Backward(Protocol):
    def before_pass(self, item: ForwardPass) -> None:
        """Called before either direction."""

    def weigh_prediction(self, sums: Tensor) -> Tensor:
        """What to differentiate for `Head.prediction_sums`."""


def run_schedule(
    batch: Batch,
    groups: ProcessGroupCollection,
    finish: Callable[[Microbatch, Tensor], Tensor | None],
    routes: Routes,
    backward: Backward | None,
) -> Outcome:
    """Run every item forward and, given `backward`, backward.

    On the last stage, `finish(microbatch, values)` gets one value per token in the user's shape,
    or two with the entropy, and returns the loss to differentiate. An exception from it or from
    `output_fn` is returned, not raised, so that the other stages can finish.
    """
    chunks, outcome, output_fn = batch.chunks, Outcome(), batch.options.output_fn
    watch, nothing = HookWatch(outcome.fail), contextlib.nullcontext()
    # Megatron multiplies a loss by the CP size and divides it by the number of microbatches.
    undo_scaling = len(batch.items) / groups.cp.size()

    def before_pass(item: ForwardPass) -> None:
        item.begin()
        routes.force(item)
        if backward:
            backward.before_pass(item)

    def forward(
        items: Iterator[ForwardPass], chunk: Chunk
    ) -> tuple[Tensor, Callable[[Tensor], object]]:
        item, inner = next(items), unwrap(chunk)
        inputs, head = _inputs(item, inner, groups.device), Head(chunk, item, batch.options, groups)
        labels = to_device(item.scored("labels"), groups.device)
        if head.model_scores_labels:
            inputs["labels"] = labels
        before_pass(item)
        sharing = item.placement.sharing
        with (
            feeding_hooks_and_head(inner, sharing, batch.hooks, groups, outcome.fail)
            if sharing
            else nothing,
            _routers_skip_padding(item, inner, groups),
            head.attached(),
        ):
            output = chunk(**inputs)
        routes.note_taken(item)
        if backward and output.grad_fn is not None:
            # A tensor's own hooks are lost if it got one inside a block that is recomputed.
            output.grad_fn.register_prehook(lambda _: before_pass(item))

        def loss_of(microbatch: Microbatch, output: Tensor) -> Tensor | None:
            if output_fn and isinstance(output, Tensor) and output.shape[:2] == labels.shape:
                drop_non_finite_grads(output, item.placement.outputs.total(microbatch.weights) == 0)
            values = (
                _values_of(output_fn, output, labels, groups) if output_fn else head.values(output)
            )
            whole = _whole(values, item, microbatch, groups)
            made_whole, loss = whole.grad_fn, finish(microbatch, whole)  # it may work in place
            if sharing and loss is not None:
                watch.check_loss(loss, made_whole)
            return loss

        def loss(output: Tensor) -> tuple[Tensor, None]:
            value, through_output = None, False
            made_by = output.grad_fn  # an in-place output_fn gives the output another
            if item.microbatch is not None:
                try:
                    value = loss_of(item.microbatch, output)
                except _PeerFailedError:
                    pass  # the peer reports it
                except Exception as error:
                    outcome.fail(error)
                if value is not None:
                    through_output, attached = _sources(value, {made_by, output.grad_fn})
                    if item.microbatch.weights.any():
                        outcome.attached += attached
                        outcome.detached += not attached
                    for extension in () if attached else record_of(chunk).extensions:
                        extension.loss_is_detached()
            if value is None or not through_output:
                zero = output[:0].sum()  # backward must still run: peers wait for it
                value = zero if value is None else value + zero
            if backward and head.prediction_sums is not None:
                value = value + backward.weigh_prediction(head.prediction_sums)
            return value * undo_scaling, None

        return output, loss

    config, layout = unwrap(chunks[0]).config, groups.layout
    rows, slots = batch.items[0].placement.index.shape
    parts = layout.tp if config.sequence_parallel else 1
    indexes = [item.placement.index for item in batch.items]
    shapes = [(index.size(1) // parts, index.size(0)) for index in indexes]
    second = None
    if sends_on_the_world(groups.pp, config):
        second = members_of(groups).side_group("pipeline", backend_of(groups.pp))
    with (
        schedule_settings(config, shapes, second),
        feeding_head_its_dtype(chunks[-1]),
        routes.bindings(),
        fewer_calls(chunks[0]),
        taking_trees(list(map(unwrap, chunks))) if batch.shares else nothing,
        watch.over(chunks) if batch.shares else nothing,
    ):
        get_forward_backward_func(pp_size=layout.pp, vp_size=layout.vpp)(
            forward_step_func=forward,
            data_iterator=[iter(batch.items) for _ in chunks],
            model=chunks,
            num_microbatches=len(batch.items),
            seq_length=slots * layout.cp,
            micro_batch_size=rows,
            forward_only=backward is None,
            p2p_communicator=communicator_for(groups.pp, config, shapes),
            pg_collection=groups,
        )
    return outcome


def _sources(loss: Tensor, output_nodes: set[object]) -> tuple[bool, bool]:
    """Whether backward from `loss` reaches the model's output, and any part of the model."""
    nodes = collections.deque([loss.grad_fn] if loss.grad_fn else [])
    seen, has_parameter = set(nodes), False
    while nodes:
        node = nodes.popleft()
        if node in output_nodes:
            return True, True
        has_parameter |= hasattr(getattr(node, "variable", None), "main_grad")
        earlier = {before for before, _ in node.next_functions if before is not None} - seen
        seen |= earlier
        nodes.extend(earlier)
    return False, has_parameter


def _inputs(item: ForwardPass, chunk: Chunk, device: torch.device) -> dict[str, object]:
    inputs: dict[str, object] = {
        "input_ids": to_device(item.own("input_ids"), device),
        "position_ids": to_device(item.own("positions"), device),
        "attention_mask": None,
    }
    if lengths := item.placement.lengths:
        bounds = to_device(torch.tensor(item.placement.bounds, dtype=torch.int32), device)
        longest, real = max(lengths), item.microbatch and item.microbatch.real_lengths
        if sharing := item.placement.sharing:
            mark_as_tree(bounds, sharing.tree)
            longest, real = sharing.tree.longest, sharing.sample_lengths
        inputs["packed_seq_params"] = PackedSeqParams(
            qkv_format="thd",
            cu_seqlens_q=bounds,
            cu_seqlens_kv=bounds,
            cu_seqlens_q_padded=bounds,
            cu_seqlens_kv_padded=bounds,
            max_seqlen_q=longest,
            max_seqlen_kv=longest,
        )
        vars(inputs["packed_seq_params"])["padded_lengths"] = lengths
        if is_hybrid(chunk):
            number_samples(inputs["packed_seq_params"])
        vars(inputs["packed_seq_params"])["real_lengths"] = real
    if not getattr(chunk, "parallel_output", True):
        inputs["runtime_gather_output"] = False  # the cross entropy takes split logits
    if item.microbatch is not None:
        inputs |= model_inputs(item.microbatch, item.placement, chunk, device)
        for extension in record_of(chunk).extensions:
            copies = _copies_that_count(item.microbatch, item.placement)
            inputs |= extension.inputs(item.microbatch.given, item.placement.pick, copies)
    return {**inputs, **item.inputs}


def _copies_that_count(
    microbatch: Microbatch, placement: Placement
) -> tuple[Tensor, Tensor] | None:
    """Without those that no counted token of their own sample comes at or after."""
    if placement.copies is None:
        return None
    (tokens, slots), sequence = placement.copies, microbatch.sequence.flatten()
    counted = microbatch.weights.flatten().nonzero().flatten()
    last = torch.full((microbatch.sequences,), -1)
    last.scatter_reduce_(0, sequence[counted], counted, "amax")
    counts = tokens <= last[sequence[tokens]]
    return tokens[counts], slots[counts]


def _routers_skip_padding(
    item: ForwardPass, chunk: Chunk, groups: ProcessGroupCollection
) -> contextlib.AbstractContextManager[object]:
    """Keep padding out of the routers' statistics, which would otherwise depend on the layout."""
    if not (item.tokens and getattr(chunk.config, "num_moe_experts", None)):
        return contextlib.nullcontext()
    # Without a mask, global_aux_loss takes all replicas to have as many tokens as this one.
    counts_all = "global_aux_loss" in chunk.config.moe_router_load_balancing_type
    if not (item.placement.padded or counts_all):
        return contextlib.nullcontext()
    is_padding = routed_here(item.placement.is_padding, chunk.config, groups)
    return giving_routers(chunk, to_device(is_padding, groups.device))


def _values_of(
    output_fn: OutputFn, output: Tensor, labels: Tensor, groups: ProcessGroupCollection
) -> Tensor:
    """If this raises on one CP rank it raises on its peers, who would wait for its values."""
    if output_fn is head_values:  # it cannot fail, so the host need not wait for the peers
        return head_values(output, labels)
    failed = torch.ones((), device=groups.device)
    try:
        values = output_fn(output, labels)
        if not isinstance(values, Tensor) or values.shape[:2] != labels.shape:
            found = list(values.shape) if isinstance(values, Tensor) else type(values).__name__
            raise ConfigError(
                f"output_fn returned {found}. Return one value per token: a tensor whose shape "
                f"starts like that of labels, {list(labels.shape)}. Under sequence parallelism, "
                "a head of your own must gather the sequence first."
            )
        failed.zero_()
    finally:
        if groups.cp.size() > 1:
            dist.all_reduce(failed, group=groups.cp)
    if groups.cp.size() > 1 and failed:
        raise _PeerFailedError
    return values


def _whole(
    values: Tensor, item: ForwardPass, microbatch: Microbatch, groups: ProcessGroupCollection
) -> Tensor:
    """This rank's per-token values joined with its CP peers', in the user's shape, masked."""
    own = item.placement.outputs.put_back(values, microbatch.input_ids.shape)
    # This sum passes gradients straight back, so each rank differentiates its own tokens.
    if groups.cp.size() > 1:
        own = reduce_from_tensor_model_parallel_region(own.clone(), group=groups.cp)
    return microbatch.masked(own)
