"""Refuse a step that cannot be meant. Each check looks at this rank alone."""

import re
import warnings
from collections.abc import Iterable, Iterator

from torch import Tensor

from pgkit.arguments import require_functions
from pgkit.collections import ProcessGroupCollection
from pgkit.collections.resolve import resolve_collection
from pgkit.errors import ConfigError, listed
from pgkit.models import heads
from pgkit.models.record import optimizer_record, require_on_device
from pgkit.protocols import Chunk, Model, Optimizer
from pgkit.training.refusals import check_kernels
from pgkit.upstream.megatron import ownership
from pgkit.upstream.megatron.optimizers import grad_scalers
from pgkit.upstream.megatron.set_weights import require_unconverted
from pgkit.upstream.megatron.wrappers import chunks_of, inner_optimizers, unwrap


def runnable_chunks(
    model: Model, groups: ProcessGroupCollection | None, output_fn: object
) -> list[Chunk]:
    """All of this rank's chunks, ready for a forward pass."""
    groups = resolve_collection(groups, model)
    layout = groups.layout
    chunks, count = chunks_of(model), layout.vpp or 1
    if len(chunks) != count:
        raise ConfigError(
            f"The model has {len(chunks)} chunks, and each rank of {layout!r} has {count}. "
            "Pass the list that get_model returned."
        )
    stages = [getattr(unwrap(chunk), "vp_stage", None) for chunk in chunks]
    if count > 1 and any(stage not in (None, number) for number, stage in enumerate(stages)):
        raise ConfigError(
            f"The model's chunks are those of virtual stages {stages}. Pass them in order."
        )
    require_on_device(chunks)
    check_kernels(chunks[0], groups)
    for name in ("hybrid_context_parallel", "dynamic_context_parallel"):
        if getattr(chunks[0].config, name, False):
            raise ConfigError(
                f"{name}=True needs a schedule that pgkit does not run. Leave it out."
            )
    require_functions(output_fn=output_fn)
    heads.adopt_head(chunks[-1])
    head = heads.own_head(chunks[-1])
    if head is not None:
        head.to(groups.device)  # one that is added after get_model is on the host
    gives_one = getattr(head, "out_features", None) == 1 and not isinstance(head, heads.ScoreHead)
    if output_fn is None and gives_one:
        raise ConfigError(
            "The output layer gives one value for each token, which has no log-probability. "
            "Pass output_fn=lambda values, _: values[..., 0]."
        )
    return chunks


def check_optimizer(optimizer: Optimizer, chunks: list[Chunk]) -> None:
    """It must update the trainable parameters of these chunks in DDP, and nothing else."""
    if not ownership.is_megatron_optimizer(optimizer):
        raise ConfigError(
            f"The optimizer is a {type(optimizer).__name__}. Pass one from get_optimizer(model)."
        )
    if any(optimizer_record(inner.optimizer).offloaded for inner in inner_optimizers(optimizer)):
        raise ConfigError("The optimizer is offloaded. Call load_megatron_optimizer() first.")
    names: dict[Tensor, str] = {p: name for chunk in chunks for name, p in chunk.named_parameters()}
    trainable = {parameter for parameter in names if parameter.requires_grad}

    def named(parameters: Iterable[Tensor]) -> str:
        return listed(sorted(re.sub(r"^(module\.)+", "", names[p]) for p in parameters), most=3)

    if any(map(ownership.was_wrapped_again, chunks)):
        raise ConfigError(
            "The model has been wrapped in DDP again. Pass what the latest wrap_model returned."
        )
    reduced = set().union(*map(ownership.reduced_parameters, chunks))
    # A module that hangs beside the model's own may have a torch optimizer of the user's.
    beside = {p for chunk in chunks for p in _attached_later(chunk)} & trainable
    if beside:
        warnings.warn(
            f"{named(beside)} came after DDP wrapped the model, so train_step neither averages "
            "their gradients nor updates them. To train them, add them before wrap_model.",
            stacklevel=10,
        )
    trainable -= beside
    if late := trainable - reduced:
        raise ConfigError(
            f"{named(late)} would not be trained: added or unfrozen after DDP wrapped the model. "
            "Build it with wrap_with_ddp=False, change it, and then call wrap_model."
        )
    held = ownership.optimized_parameters(optimizer)
    if held - reduced - names.keys():
        raise ConfigError(
            "The optimizer updates parameters of another model. Pass the one that "
            "get_optimizer made for this model."
        )
    if not ownership.reads_buffers_of(optimizer, chunks):
        raise ConfigError(
            "The optimizer was made before the model was last wrapped in DDP, or with another "
            "use_distributed_optimizer than its ddp_config. Make a new one with get_optimizer."
        )
    require_unconverted(optimizer)
    if len({id(s) for s in grad_scalers(optimizer) if hasattr(s, "growth_factor")}) > 1:
        raise ConfigError(
            "The optimizer's dense and expert parts each have a dynamic loss scale, and the two "
            "would drift apart. Make it with get_optimizer(model), which gives them one."
        )
    if (missing := trainable - held) and not ownership.deals_out_parameters(optimizer):
        raise ConfigError(
            f"The optimizer does not update {named(missing)}. Make it with get_optimizer from all "
            "of the model's chunks, after any parameter is unfrozen."
        )
    if len(trainable) < len(names) and (
        frozen := names.keys() & ownership.frozen_yet_moving(optimizer)
    ):
        raise ConfigError(
            f"Weight decay or momentum would still move {named(frozen)}: frozen after the "
            "optimizer was made. Freeze parameters before wrap_model and get_optimizer."
        )


def _attached_later(chunk: Chunk) -> Iterator[Tensor]:
    """The parameters of children that `wrap_model`, which marks every parameter, never saw."""
    model = unwrap(chunk)
    for name, child in model.named_children():
        parameters = list(child.parameters())
        seen = any(hasattr(p, "tensor_model_parallel") for p in parameters)
        if not seen and name not in ("embedding", "decoder", "output_layer"):
            yield from parameters
