"""Run a batch through Megatron's own pipeline schedules."""

import contextlib
import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
import torch.distributed as dist
from megatron.core.packed_seq_params import PackedSeqParams
from megatron.core.pipeline_parallel import get_forward_backward_func
from megatron.core.tensor_parallel import reduce_from_tensor_model_parallel_region
from torch import Tensor

from pgkit._errors import ConfigError
from pgkit.collections import ProcessGroupCollection
from pgkit.mcore.bindings import Bindings
from pgkit.mcore.pipeline import communicator_for
from pgkit.mcore.stepping import giving_routers
from pgkit.mcore.wrappers import unwrap
from pgkit.training._batch import Batch, Item
from pgkit.training._microbatch import Microbatch

OutputFn = Callable[[Tensor, Tensor], Tensor]

# For an unwrapped chunk, a function that gives further keyword arguments for its forward pass.
# This is how a higher room has its own per-token inputs carried along.
extra_inputs: "weakref.WeakKeyDictionary[torch.nn.Module, Callable[[Item], Mapping[str, Any]]]" = (
    weakref.WeakKeyDictionary()
)


class _PeerFailedError(Exception):
    pass


def run_schedule(
    chunks: list[Any],
    batch: Batch,
    groups: ProcessGroupCollection,
    output_fn: OutputFn | None,
    finish: Callable[[Microbatch, Tensor], Tensor | None],
    before_backward: Callable[[Item], None] | None,
) -> Exception | None:
    """Run every item forward and, given `before_backward`, backward.

    On the last stage, `finish(microbatch, values)` gets one value per token in the user's shape,
    and returns the loss to differentiate. An exception from it or from `output_fn` is returned,
    not raised, so that the other stages can finish.
    """
    failures: list[Exception] = []
    # Megatron multiplies a loss by the CP size and divides it by the number of microbatches.
    undo_scaling = len(batch.items) / groups.cp.size()

    def forward(items: Iterator[Item], chunk: Any) -> tuple[Tensor, Callable[[Tensor], Any]]:
        item, inner = next(items), unwrap(chunk)
        inputs = _inputs(item, inner, groups.device)
        labels = _picked(item, "labels", groups.device)
        if output_fn is None:
            inputs["labels"] = labels
        with _routers_skip_padding(item, inner, groups):
            output = chunk(**inputs)
        if before_backward and output.requires_grad:
            output.register_hook(lambda _: before_backward(item))

        def loss(output: Tensor) -> tuple[Tensor, None]:
            value = None
            if item.microbatch is not None:
                try:
                    values = _values_of(output_fn, output, labels, groups) if output_fn else -output
                    value = finish(item.microbatch, _whole(values, item, item.microbatch, groups))
                except _PeerFailedError:
                    pass  # the peer reports it
                except Exception as error:
                    failures.append(error)
            if value is None or not value.requires_grad:
                value = output[:0].sum()  # zero, but backward must still run: peers wait for it
            return value * undo_scaling, None

        return output, loss

    config, layout = unwrap(chunks[0]).config, groups.layout
    rows, slots = batch.items[0].placement.index.shape
    parts = layout.tp if config.sequence_parallel else 1
    indexes = [item.placement.index for item in batch.items]
    shapes = [(index.size(1) // parts, index.size(0)) for index in indexes]
    with Bindings((config, {"variable_seq_lengths": len(set(shapes)) > 1})):
        get_forward_backward_func(pp_size=layout.pp, vp_size=layout.vpp)(
            forward_step_func=forward,
            data_iterator=[iter(batch.items) for _ in chunks],
            model=chunks,
            num_microbatches=len(batch.items),
            seq_length=slots * layout.cp,
            micro_batch_size=rows,
            forward_only=before_backward is None,
            p2p_communicator=communicator_for(groups.pp, config, shapes),
            pg_collection=groups,
        )
    return failures[0] if failures else None


def _picked(item: Item, field: str, device: torch.device) -> Tensor:
    if item.microbatch is None:
        return torch.zeros_like(item.placement.index, device=device)
    return item.placement.pick(getattr(item.microbatch, field)).to(device)


def _inputs(item: Item, chunk: Any, device: torch.device) -> dict[str, Any]:
    inputs: dict[str, Any] = {
        "input_ids": _picked(item, "input_ids", device),
        "position_ids": _picked(item, "positions", device),
        "attention_mask": None,
    }
    if lengths := item.placement.lengths:
        bounds = torch.tensor(item.placement.bounds, dtype=torch.int32, device=device)
        inputs["packed_seq_params"] = PackedSeqParams(
            qkv_format="thd",
            cu_seqlens_q=bounds,
            cu_seqlens_kv=bounds,
            cu_seqlens_q_padded=bounds,
            cu_seqlens_kv_padded=bounds,
            max_seqlen_q=max(lengths),
            max_seqlen_kv=max(lengths),
        )
    if not getattr(chunk, "parallel_output", True):
        inputs["runtime_gather_output"] = False  # the cross entropy takes split logits
    return inputs | dict(extra_inputs[chunk](item) if chunk in extra_inputs else {})


def _routers_skip_padding(
    item: Item, chunk: Any, groups: ProcessGroupCollection
) -> contextlib.AbstractContextManager[object]:
    """Keep padding out of the routers' statistics, which would otherwise depend on the layout."""
    has_tokens = item.microbatch is not None and len(item.microbatch.kept) > 0
    if not (
        has_tokens and item.placement.padded and getattr(chunk.config, "num_moe_experts", None)
    ):
        return contextlib.nullcontext()
    mask = item.placement.is_padding.to(groups.device)
    if chunk.config.sequence_parallel:
        mask = mask.chunk(groups.tp.size(), dim=1)[groups.tp.rank()]
    return giving_routers(chunk, mask)


def _values_of(
    output_fn: OutputFn, output: Tensor, labels: Tensor, groups: ProcessGroupCollection
) -> Tensor:
    """If this raises on one CP rank it raises on its peers, who would wait for its values."""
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
    values: Tensor, item: Item, microbatch: Microbatch, groups: ProcessGroupCollection
) -> Tensor:
    """This rank's per-token values joined with its CP peers', in the user's shape."""
    own = item.placement.put_back(values, microbatch.input_ids.shape)
    # This sum passes gradients straight back, so each rank differentiates its own tokens.
    whole: Tensor = reduce_from_tensor_model_parallel_region(own.clone(), group=groups.cp)
    return whole
