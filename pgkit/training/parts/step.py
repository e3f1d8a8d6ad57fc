"""A step of a model of several parts: one token count, one gradient norm and one verdict.

The encoders run forward on all of a call's items, then the language model runs its whole schedule,
and then the encoders run backward. So they hold the activations of all those items meanwhile.
"""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist

from pgkit.collections import ProcessGroupCollection
from pgkit.collections.collection import members_of
from pgkit.collections.collective import is_verdict_of
from pgkit.collections.resolve import activate_for
from pgkit.errors import ConfigError
from pgkit.models.parts import LANGUAGE, ModelPart
from pgkit.models.record import require_trainable
from pgkit.training.agreement import agreed, require_gradients, stepping_on
from pgkit.training.arguments import check_optimizer
from pgkit.training.backward import replicas_summed, run_backward
from pgkit.training.batch import Batch
from pgkit.training.gradients import Gradients, UpdateResult, pending_in
from pgkit.training.options import StepOptions
from pgkit.training.parts.feeding import FedModel, Feed, Microbatches, has_work
from pgkit.training.parts.optimizer import JointOptimizer
from pgkit.training.parts.together import confirming, failing_as_one, from_language, opening, summed
from pgkit.training.totals import BatchResult, Totals
from pgkit.upstream.bindings import temporarily


class _Gradients(Gradients):
    """One part's. They count only once every part has come through a batch."""

    def run(self, call: str, batch: Batch, groups: ProcessGroupCollection, reduce: bool) -> Totals:
        return run_backward(call, batch, self.optimizer, groups, self._routers, reduce=reduce)

    def note(self, tokens: float, *, hold: bool) -> None:
        self._tokens += tokens
        self.calls += 1
        if hold and self.calls == 1:
            self._hold()

    def undo(self) -> None:
        self._buffers.restore()
        self.spoiled = True

    @property
    def counts(self) -> bool:
        """Whether the part has had a share in any loss."""
        return bool(self._tokens)


def step_parts(
    model: FedModel, optimizer: Any, microbatches: Microbatches, options: StepOptions, given: object
) -> tuple[BatchResult, UpdateResult]:
    call = "run train_step"
    with (
        _fed("train_step", model, optimizer, microbatches, options, given) as feed,
        failing_as_one(model, call) as work,
    ):
        held, done = _add(call, model, optimizer, feed, reduce=True)
        work.is_torn = True
        return done, _apply(call, model, optimizer, held)


def add_to_parts(
    model: FedModel, optimizer: Any, microbatches: Microbatches, options: StepOptions, given: object
) -> BatchResult:
    call = "run forward_backward"
    with (
        _fed("forward_backward", model, optimizer, microbatches, options, given) as feed,
        failing_as_one(model, call),
    ):
        return _add(call, model, optimizer, feed, reduce=False)[1]


def update_parts(model: FedModel, optimizer: Any, given: object) -> UpdateResult:
    call = "run optimizer_step"
    with torch.inference_mode(False):
        if not _open(call, model, optimizer, given):
            raise ConfigError("No gradients are pending. Call forward_backward first.")
        with failing_as_one(model, call) as work:
            work.is_torn = True
            held = _gradients_of(model, optimizer)
            for part, gradients in held.items():
                gradients.forget()
                if part.name == LANGUAGE:
                    with stepping_on(part.collection, part.chunks):
                        gradients.reduce(part.collection)
            return _apply(call, model, optimizer, held)


def values_of_parts(
    call: str,
    model: FedModel,
    microbatches: Microbatches,
    given: object,
    agree: Callable[[Any, Microbatches, ProcessGroupCollection], Batch],
    values_of: Callable[..., list[Any]],
) -> list[Any]:
    """For `compute_log_probs`, whose two halves are the last arguments."""
    language, values = model.parts[LANGUAGE], []

    def batch_of(text: Microbatches) -> Batch:
        with activate_for(language.collection, language.chunks):
            return agree(language.chunks, text, language.collection)

    def is_known(error: Exception) -> bool:
        return is_verdict_of(members_of(language.collection), error)

    with torch.inference_mode(False), torch.no_grad():
        with opening(model).checking(call):
            model.require_own_groups(given)
        feed = Feed(model, call, microbatches, batch_of, training=False)
        with failing_as_one(model, call), feed.encoded(), confirming(model.members, call, is_known):
            if feed.batch and feed.batch.items:
                with activate_for(language.collection, language.chunks):
                    values = values_of(feed.batch, language.collection)
    return values


def _open(
    call: str, model: FedModel, optimizer: Any, given: object, check: Callable[[], object] = tuple
) -> bool:
    """A call's first vote. Gives whether gradients are pending."""

    def pending() -> list[float]:
        check()
        model.require_own_groups(given)
        if not isinstance(optimizer, JointOptimizer):
            raise ConfigError(
                f"The optimizer is a {type(optimizer).__name__}, which does not train all parts of "
                "a MultimodalModel. Pass the whole model to get_optimizer."
            )
        found = []
        for part in model.own:
            if (own := optimizer.by_part.get(part.name)) is not None:
                check_optimizer(own, require_trainable(part.chunks))
                found.append(pending_in(part.chunks, own) is not None)
            elif part.name == LANGUAGE or has_work(part):
                raise ConfigError(
                    f"The optimizer does not update the part {part.name!r}. Build the model with "
                    "wrap_with_ddp=False, unfreeze it, and then call wrap_model and get_optimizer."
                )
        return [any(found), not all(found)]

    some, not_all = map(max, opening(model).maxima(call, pending))
    if some and not_all:
        raise ConfigError(
            "Only some ranks or parts have pending gradients. Call optimizer.zero_grad() on every "
            "rank, and run the step's batches again."
        )
    return bool(some)


@contextlib.contextmanager
def _fed(
    name: str,
    model: FedModel,
    optimizer: Any,
    microbatches: Microbatches,
    options: StepOptions,
    given: object,
) -> Iterator[Feed]:
    """The block runs only if every member's arguments are good."""
    has_grad = torch.is_grad_enabled() and not torch.is_inference_mode_enabled()

    def batch_of(text: Microbatches) -> Batch:
        chunks, own = model.parts[LANGUAGE].chunks, optimizer.by_part[LANGUAGE]
        with agreed(name, chunks, own, text, options, None) as (batch, _):
            return batch

    with torch.inference_mode(False):
        _open(f"run {name}", model, optimizer, given, lambda: require_gradients(name, has_grad))
        yield Feed(model, f"run {name}", microbatches, batch_of, training=True)


def _gradients_of(model: FedModel, optimizer: JointOptimizer) -> dict[ModelPart, _Gradients]:
    """Those that are pending, or new ones."""
    held = {}
    for name, own in optimizer.by_part.items():
        part = model.parts[name]
        with stepping_on(part.collection, part.chunks):
            pending = pending_in(part.chunks, own)
            held[part] = (
                pending if isinstance(pending, _Gradients) else _Gradients(part.chunks, own)
            )
    return held


def _add(
    call: str, model: FedModel, optimizer: JointOptimizer, feed: Feed, *, reduce: bool
) -> tuple[dict[ModelPart, _Gradients], BatchResult]:
    """With `reduce`, the language model's gradients are summed over its ranks."""
    language, held = model.parts[LANGUAGE], _gradients_of(model, optimizer)
    totals, scale = None, 1
    try:
        with feed.encoded():
            if feed.batch:
                scale = replicas_summed(feed.batch.chunks[0].config, language.collection)
                with stepping_on(language.collection, language.chunks):
                    totals = held[language].run(call, feed.batch, language.collection, reduce)
        with confirming(model.members, call):
            own = totals.result() if totals else None
        done = from_language(model, own)
        for crossing in feed.crossings.values():
            crossing.backward(scale)
    except BaseException:
        for gradients in held.values():
            gradients.undo()
        raise
    for part, gradients in held.items():
        # As in torch, momentum and weight decay leave alone an encoder that has had no item.
        took_part = part is language or feed.crossings[part.name].jobs
        gradients.note(done.tokens if took_part else 0, hold=not reduce)
    return held, done


def _apply(
    call: str, model: FedModel, optimizer: JointOptimizer, held: Mapping[ModelPart, _Gradients]
) -> UpdateResult:
    stepping = [(part, gradients) for part, gradients in held.items() if gradients.counts]
    norm, parts = _step_each(
        stepping, 0.0, lambda own: summed(model.members, call, own, len(stepping))
    )
    for gradients in (gradients for gradients in held.values() if not gradients.counts):
        gradients.apply()  # it only puts the buffers back
    limit = getattr(optimizer.config, "grad_norm_skip_threshold", math.inf)
    return UpdateResult(norm, not (parts and math.isfinite(norm) and norm <= limit))


def _step_each(
    stepping: Sequence[tuple[ModelPart, _Gradients]],
    squares: float,
    sum_over_ranks: Callable[[float], list[float]],
) -> tuple[float, float]:
    """Each part takes Megatron's own step, in which the whole norm stands for its own.

    The whole is known only once every part has measured its own. So when one part asks for the
    norm, the next part's step runs inside that call, and the last one sums over all ranks.

    Returns:
        The whole norm, and how many parts have stepped on all ranks.
    """
    if not stepping:
        total, parts = sum_over_ranks(squares)
        return math.sqrt(total), parts
    (part, gradients), *rest = stepping
    optimizer: Any = gradients.optimizer
    measure = optimizer.get_grad_norm

    @functools.cache
    def whole() -> tuple[float, float]:
        norm = float(measure() or 0)
        own = norm * norm if dist.get_rank() == part.layout.ranks[0] else 0
        return _step_each(rest, squares + own, sum_over_ranks)

    with stepping_on(part.collection, part.chunks):
        if part.name != LANGUAGE:
            part.chunks[0].finish_grad_sync()
        with temporarily(optimizer, get_grad_norm=lambda: whole()[0]):
            gradients.apply()
        return whole()
