"""Members agree that a step can run, before any of them begins it."""

import contextlib
from collections.abc import Iterable, Iterator, Mapping

import torch

from pgkit.collections import ProcessGroupCollection
from pgkit.collections.collection import members_of
from pgkit.collections.resolve import activate_for, collection_to_tell
from pgkit.errors import ConfigError
from pgkit.models.record import extensions_of, record_of, require_trainable
from pgkit.protocols import Chunk, Model, Optimizer
from pgkit.training.arguments import check_optimizer, runnable_chunks
from pgkit.training.batch import Batch, agree_on_batch
from pgkit.training.fast_paths.reductions import in_place_reductions
from pgkit.training.gradients import pending_in
from pgkit.training.options import StepOptions
from pgkit.training.refusals import check_steppable


@contextlib.contextmanager
def stepping_on(groups: ProcessGroupCollection, model: Model) -> Iterator[None]:
    members_of(groups).require_not_aborted()
    # In inference mode, gloo could not tell the others of an error.
    with torch.inference_mode(False), activate_for(groups, model), in_place_reductions():
        yield


@contextlib.contextmanager
def agreed(
    name: str,
    model: Model,
    optimizer: Optimizer,
    microbatches: Iterable[Mapping[str, object]],
    options: StepOptions,
    given: ProcessGroupCollection | None,
) -> Iterator[tuple[Batch, ProcessGroupCollection]]:
    """The block runs, on the model's collection, only if every member's arguments are good."""
    has_grad = torch.is_grad_enabled() and not torch.is_inference_mode_enabled()
    groups = collection_to_tell(given, model)

    def check() -> list[Chunk]:
        require_gradients(name, has_grad)
        chunks = require_trainable(runnable_chunks(model, given, options.output_fn))
        check_steppable(chunks[0])
        check_optimizer(optimizer, chunks)
        origin = record_of(chunks[0]).origin
        if origin and origin.has_head and not (options.loss_fn or options.output_fn):
            raise ConfigError("A model with a head has no loss of its own. Pass loss_fn.")
        if pending_in(chunks, optimizer) and name == "train_step":
            raise ConfigError(
                "train_step would discard the pending gradients of forward_backward. Call "
                "optimizer_step to apply them, or optimizer.zero_grad() to drop them."
            )
        for extension in extensions_of(chunks):
            extension.watch(optimizer)
        return chunks

    with stepping_on(groups, model):
        batch = agree_on_batch(f"run {name}", check, microbatches, options, groups)
        _check_trainable(batch)
        yield batch, groups


def require_gradients(name: str, has_grad: bool) -> None:
    if not has_grad:
        raise ConfigError(
            f"{name} was called under torch.no_grad() or torch.inference_mode(), "
            "so there would be no gradients. Call it outside, or use compute_log_probs."
        )


def _check_trainable(batch: Batch) -> None:
    config = batch.chunks[0].config
    if not batch.items:
        raise ConfigError("No rank passed a microbatch. Pass at least one.")
    if not getattr(config, "num_moe_experts", None):
        return
    if config.tensor_model_parallel_size > 1 and not config.sequence_parallel:
        raise ConfigError("Training MoE layers under TP needs sequence_parallel=True. Set it.")
    if batch.has_empty and "global_aux_loss" in config.moe_router_load_balancing_type:
        raise ConfigError(
            "A microbatch's attention_mask is all zeros, and global_aux_loss would count its "
            "padding as tokens. Give every microbatch a token."
        )
