"""A step's gradients, from its first backward pass until the optimizer has had them."""

import contextlib
import math

import attrs

from pgkit.collections import ProcessGroupCollection
from pgkit.errors import ConfigError
from pgkit.models.record import extensions_of, record_of, state_modules
from pgkit.protocols import Chunk, Optimizer
from pgkit.tensors.set_weights import SetWeights
from pgkit.training.backward import run_backward
from pgkit.training.batch import Batch
from pgkit.training.chained import UnanimousOptimizer
from pgkit.training.fast_paths.fewer_calls import fewer_optimizer_calls
from pgkit.training.modes import in_mode
from pgkit.training.routers import Routers
from pgkit.training.totals import Totals
from pgkit.upstream.megatron import stepping
from pgkit.upstream.megatron.buffers import SavedBuffers
from pgkit.upstream.megatron.optimizers import grad_scalers
from pgkit.upstream.megatron.parallel_state import clear_aux_loss_log
from pgkit.upstream.megatron.wrappers import finish_reductions


@attrs.frozen
class UpdateResult:
    """What `optimizer_step` gives on every rank. The fields are those of `StepResult`."""

    grad_norm: float
    skipped: bool


class Gradients:
    """Making one starts a step. From `hold` until it ends, the chunks' records keep it as pending.

    Attributes:
        calls: How many batches have been added.
        spoiled: Whether a batch failed part of the way through, after earlier ones.
    """

    def __init__(self, chunks: list[Chunk], optimizer: Optimizer) -> None:
        self.chunks, self.optimizer, self._routers = chunks, optimizer, Routers(chunks)
        self.calls, self.spoiled, self._tokens = 0, False, 0.0
        self._held = contextlib.ExitStack()
        self._routers.keep_in_float32()
        self._buffers = SavedBuffers(chunks, apart=state_modules(chunks))
        self._routers.reset_counts()
        for chunk in chunks:
            finish_reductions(chunk)
            chunk.zero_grad_buffer()
        optimizer.zero_grad()
        clear_aux_loss_log()

    def add(
        self, call: str, batch: Batch, groups: ProcessGroupCollection, *, reduce: bool
    ) -> Totals:
        try:
            totals = run_backward(call, batch, self.optimizer, groups, self._routers, reduce=reduce)
            if not reduce:
                totals.result()
        except BaseException:
            self._buffers.restore()
            self.spoiled = True
            raise
        self.calls += 1
        self._tokens += batch.loss_tokens
        if self.calls == 1 and not reduce:
            self._hold()
        return totals

    def _hold(self) -> None:
        def drop() -> None:
            self._buffers.restore()
            self.forget()

        self._held.enter_context(stepping.awaiting_reduction(self.optimizer, drop))
        for record in map(record_of, self.chunks):
            record.pending = self
            self._held.callback(setattr, record, "pending", None)

    def forget(self) -> None:
        self._held.close()

    def reduce(self, groups: ProcessGroupCollection) -> None:
        self.forget()
        with in_mode(self.chunks, training=True), self._routers.bindings():
            stepping.reduce_gradients(self.chunks, groups)

    def apply(self, totals: Totals | None = None) -> UpdateResult:
        """Unless the batch's `totals` are sound, the step is skipped."""
        applied = False
        grad_norm: float | None = 0.0
        scales = [(scaler, scaler.state_dict()) for scaler in grad_scalers(self.optimizer)]
        try:
            if self._tokens:  # or else only weight decay and momentum would move the weights
                applied, grad_norm = self._step(totals)
        except Exception:
            if totals is None or totals.all_came():  # or else the groups were aborted before this
                raise
        if totals and not totals.are_sound():
            applied = False
            for scaler, state in scales:
                scaler.load_state_dict(state)
        if not applied:
            self._buffers.restore()
        return UpdateResult(math.nan if grad_norm is None else float(grad_norm), not applied)

    def _step(self, totals: Totals | None) -> tuple[bool, float | None]:
        optimizer, extensions = self.optimizer, extensions_of(self.chunks)
        finds_them_itself = isinstance(optimizer, UnanimousOptimizer)
        set_weights = None if finds_them_itself else SetWeights(optimizer)

        def is_ready() -> bool:
            """The host has waited for the norm, so all these have arrived without another wait."""
            for extension in extensions:
                extension.finish_reads()
            if set_weights:
                set_weights.adopt()
            return totals is None or totals.are_sound()

        with (
            stepping.skipping_non_finite_steps(optimizer, is_ready),
            fewer_optimizer_calls(),
            contextlib.ExitStack() as deferred,
        ):
            for extension in extensions:
                deferred.enter_context(extension.deferring_reads())
            applied, grad_norm, _ = optimizer.step()
        for extension in extensions:  # a member that skipped the step has not been in is_ready
            extension.finish_reads()
        return applied, grad_norm


def pending_in(chunks: list[Chunk], optimizer: Optimizer) -> Gradients | None:
    """The step that is under way, if there is one and it can go on."""
    pending = record_of(chunks[0]).pending
    if not isinstance(pending, Gradients):
        return None
    if pending.spoiled:
        raise ConfigError(
            "A call of forward_backward failed after it had added to the gradients of earlier "
            "calls. Call optimizer.zero_grad() on every rank, and run the step's batches again."
        )
    if pending.optimizer is not optimizer:
        raise ConfigError(
            "The model's pending gradients were made for another optimizer. Pass that one, or "
            "call its zero_grad()."
        )
    return pending
