"""What a step sets in Megatron, or works around, for as long as it runs."""

import math
from collections.abc import Callable
from typing import Any, NoReturn

from megatron.core.distributed import DistributedDataParallel, finalize_model_grads
from megatron.core.fp4_utils import get_fp4_align_size
from megatron.core.fp8_utils import get_fp8_align_size
from megatron.core.optimizer import MegatronOptimizer
from megatron.core.transformer import TransformerConfig

from pgkit.errors import ConfigError
from pgkit.upstream.bindings import Change
from pgkit.upstream.megatron.wrappers import bucket_groups
from pgkit.upstream.patches import Scope, patch, under


@patch(
    "glue",
    Scope.STEP,
    *under(
        ".transformer:TransformerConfig.",
        "grad_scale_func",
        "no_sync_func",
        "grad_sync_func",
        "finalize_model_grads_func",
    ),
)
def training_settings(
    chunks: list[DistributedDataParallel], optimizer: MegatronOptimizer, *, reduce: bool
) -> list[Change]:
    """Sets the config's gradient callbacks, as Megatron's training script would. While gradients
    are still being added up nothing is summed over ranks, since the distributed optimizer's sum
    overwrites part of a rank's own."""
    # The caller divides the loss by the token count itself.
    config = chunks[0].config
    finalize = config.finalize_model_grads_func or finalize_model_grads
    no_sync = [chunk.no_sync for chunk in chunks]
    settings: dict[str, object] = {
        "grad_scale_func": optimizer.scale_loss,
        "no_sync_func": no_sync if len(chunks) > 1 else no_sync[0],
        "finalize_model_grads_func": lambda model, _, **kwargs: finalize(model, None, **kwargs),
    }
    if not reduce:
        settings |= {"finalize_model_grads_func": lambda *_, **__: None, "grad_sync_func": None}
    changes = [(chunk.config, settings) for chunk in chunks]
    return [*changes, *([] if reduce else _without_overlap(chunks))]


@patch("glue", Scope.STEP, *under(".optimizer:MegatronOptimizer.", "zero_grad", "step"))
def awaiting_reduction(optimizer: MegatronOptimizer, drop: Callable[[], None]) -> list[Change]:
    """Makes the optimizer refuse `step` after `forward_backward`, while the gradients are one
    rank's, and drop them on `zero_grad`."""
    stock = optimizer.zero_grad

    def zero_grad(*args: object, **kwargs: object) -> None:
        drop()
        stock(*args, **kwargs)

    def step(*args: object, **kwargs: object) -> NoReturn:
        raise ConfigError(
            "The gradients of forward_backward are not yet summed over ranks. Call "
            "optimizer_step(model, optimizer) in place of optimizer.step()."
        )

    return [(optimizer, {"zero_grad": zero_grad, "step": step})]


def reduce_gradients(chunks: list[DistributedDataParallel], groups: object) -> None:
    """What a schedule would have ended with."""
    finalize = chunks[0].config.finalize_model_grads_func or finalize_model_grads
    with training_settings.apply(*_without_overlap(chunks)):
        finalize(chunks, None, pg_collection=groups)


def _without_overlap(chunks: list[DistributedDataParallel]) -> list[Change]:
    owners = (owner for chunk in chunks for owner in (chunk, *bucket_groups(chunk)))
    configs = {id(owner.ddp_config): owner.ddp_config for owner in owners}
    return [(config, {"overlap_grad_reduce": False}) for config in configs.values()]


def token_alignment(config: TransformerConfig) -> int:
    """Transformer Engine's FP8 and FP4 products fail unless the tokens are a multiple of this."""
    if getattr(config, "fp4", None):
        return int(get_fp4_align_size(config.fp4_recipe))
    return get_fp8_align_size(config.fp8_recipe) if getattr(config, "fp8", None) else 1


@patch(
    "glue",
    Scope.STEP,
    *under(
        ".optimizer:MegatronOptimizer.",
        "step",
        "step_with_ready_grads",
        "get_grad_norm",
        "clip_grad_norm",
    ),
)
def skipping_non_finite_steps(
    optimizer: MegatronOptimizer, is_ready: Callable[[], bool]
) -> list[Change]:
    """Skips a step whose gradients are not finite, which Megatron applies unless it has a loss
    scaler. It also measures the norm without clipping, and has a rank with no parameters heed
    `grad_norm_skip_threshold`."""
    step, apply = optimizer.step, optimizer.step_with_ready_grads
    limit = getattr(getattr(optimizer, "config", None), "grad_norm_skip_threshold", math.inf)
    norms: list[Any] = []

    def noting(measure: Callable[..., object]) -> Callable[..., object]:
        def measure_and_note(*args: object, **kwargs: object) -> object:
            norms.append(measure(*args, **kwargs))
            return norms[-1]

        return measure_and_note

    def step_with_ready_grads() -> object:
        norm = float(norms[-1] if norms else optimizer.get_grad_norm())
        return math.isfinite(norm) and norm <= limit and is_ready() and apply()

    def step_with_norm() -> tuple[object, object, object]:
        applied, norm, zeros = step()
        return applied, norms[-1] if norms else norm, zeros

    changes = {
        "get_grad_norm": noting(optimizer.get_grad_norm),
        "clip_grad_norm": noting(optimizer.clip_grad_norm),
        "step_with_ready_grads": step_with_ready_grads,
        "step": step_with_norm,
    }
    return [(optimizer, changes)]
