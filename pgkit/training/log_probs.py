"""The forward-only counterpart of a step."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from pgkit.arguments import as_flag
from pgkit.collections import ProcessGroupCollection
from pgkit.collections.collection import members_of
from pgkit.collections.collective import gather
from pgkit.collections.failures import failing_together
from pgkit.collections.resolve import activate_for, collection_to_tell
from pgkit.protocols import Chunk, Model, OutputFn
from pgkit.training.arguments import runnable_chunks
from pgkit.training.batch import Batch, agree_on_batch
from pgkit.training.microbatch import Microbatch
from pgkit.training.modes import in_mode
from pgkit.training.options import StepOptions
from pgkit.training.parts.feeding import FedModel
from pgkit.training.parts.step import values_of_parts
from pgkit.training.parts.together import confirming
from pgkit.training.routes import Routes
from pgkit.training.schedule import run_schedule
from pgkit.training.values import TokenValues
from pgkit.upstream.megatron.buffers import keeping_largest_logits
from pgkit.upstream.megatron.replay import require_replayable
from pgkit.upstream.megatron.wrappers import gathers_late, unwrap

_RUN = "run compute_log_probs"


def compute_log_probs(
    model: Model | FedModel,
    microbatches: Iterable[Mapping[str, object]],
    *,
    output_fn: OutputFn | None = None,
    groups: ProcessGroupCollection | None = None,
    temperature: float = 1.0,
    entropy: bool = False,
    routing: bool = False,
) -> list[Any]:
    """Each label's log-probability, without gradients or dropout. All members call it.

    Args:
        model: Chunks, in DDP or not, or a `MultimodalModel`.
        microbatches: As in `train_step`.
        output_fn: As in `train_step`, to get other values per token.
        groups: The model's collection.
        temperature: As in `train_step`.
        entropy: Also give each token's entropy.
        routing: Also give each token's experts, which a microbatch's `routed_experts` can force.

    Returns:
        On every rank, a [batch, sequence] tensor for each of its microbatches. It is 0 on padding,
            and where the label is -100, with an `output_fn` too. With `entropy` or `routing`, each
            is a `TokenValues` instead.

    Raises:
        ConfigError: On every member, if any has a bad argument or an offloaded model.
        GroupError: As in `train_step`.
    """

    def check(model: Model, given: ProcessGroupCollection | None) -> list[Chunk]:
        chunks = runnable_chunks(model, given, output_fn)
        for chunk in chunks if as_flag("routing", routing) else ():
            require_replayable(unwrap(chunk), "routing=True")
        return chunks

    def agree(language: Model, text: Any, own: ProcessGroupCollection) -> Batch:
        return agree_on_batch(_RUN, lambda: check(language, own), text, options, own)

    options = StepOptions(None, output_fn, temperature, entropy, routing, trains=False)
    if isinstance(model, FedModel):
        return values_of_parts(_RUN, model, microbatches, groups, agree, _values_of)
    given, groups = groups, collection_to_tell(groups, model)
    members_of(groups).require_not_aborted()
    # Megatron keeps scratch buffers, and training cannot reuse one made in inference mode.
    with torch.inference_mode(False), torch.no_grad(), activate_for(groups, model):
        batch = agree_on_batch(_RUN, lambda: check(model, given), microbatches, options, groups)
        if not batch.items:
            return []
        with failing_together(groups, _RUN, is_torn=gathers_late(batch.chunks)):
            return _values_of(batch, groups)


def _values_of(batch: Batch, groups: ProcessGroupCollection) -> list[Any]:
    results: list[Tensor] = []

    def keep(_: Microbatch, values: Tensor) -> None:
        results.append(values)

    options, routes = batch.options, Routes(batch, groups)
    with in_mode(batch.chunks, training=False), keeping_largest_logits(batch.chunks):
        failure = run_schedule(batch, groups, keep, routes, None).failure
    with confirming(members_of(groups), _RUN):  # tells all of an error in `output_fn`
        if failure:
            raise failure
    results = _from_last_stage(results, groups)
    if not (options.entropy or options.routing):
        return results
    return [
        TokenValues(
            values[..., 0].contiguous() if options.entropy else values,
            values[..., 1].contiguous() if options.entropy else None,
            routes.whole(item, values.shape[:2]) if options.routing else None,
        )
        for item, values in zip(batch.items, results, strict=False)  # fillers come last
    ]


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
