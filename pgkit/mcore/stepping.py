"""What a step sets in Megatron, or works around, for as long as it runs."""

import contextlib
import math
from collections.abc import Callable
from typing import Any

from megatron.core.distributed import finalize_model_grads
from megatron.core.transformer.moe.router import Router
from torch import Tensor

from pgkit.mcore.bindings import Bindings


def training_settings(chunks: list[Any], optimizer: Any) -> Bindings:
    """What Megatron's training script would have put in the config.

    The caller divides the loss by the token count, and weighs auxiliary losses, itself.
    """
    config = chunks[0].config
    finalize = config.finalize_model_grads_func or finalize_model_grads
    no_sync = [chunk.no_sync for chunk in chunks]
    settings = {
        "grad_scale_func": optimizer.scale_loss,
        "no_sync_func": no_sync if len(chunks) > 1 else no_sync[0],
        "finalize_model_grads_func": lambda model, _, **kwargs: finalize(model, None, **kwargs),
    }
    routers = _routers(chunks) if config.calculate_per_token_loss else []
    return Bindings(
        *((chunk.config, settings) for chunk in chunks),
        *((router, {"calculate_per_token_loss": False}) for router in routers),
    )


def undo_for_expert_biases(chunks: list[Any]) -> Callable[[], None]:
    """Megatron moves these as it finishes the gradients, before a step can be given up."""
    biased = getattr(chunks[0].config, "moe_router_enable_expert_bias", False)
    before = [(r.expert_bias, r.expert_bias.clone()) for r in _routers(chunks)] if biased else []

    def undo() -> None:
        for bias, value in before:
            bias.copy_(value)

    return undo


def giving_routers(chunk: Any, padding_mask: Tensor) -> contextlib.ExitStack:
    """Hand the mask straight to the decoder and its layers.

    `GPTModel` splits it on the first stage only, and block recompute forgets it for the layers that
    it does not recompute.
    """

    def add_mask(module: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        return args, kwargs | {"padding_mask": padding_mask}

    hooks = contextlib.ExitStack()
    for module in (chunk.decoder, *chunk.decoder.layers):
        hooks.enter_context(module.register_forward_pre_hook(add_mask, with_kwargs=True))
    return hooks


def skipping_non_finite_steps(optimizer: Any) -> Bindings:
    """Without a loss scaler Megatron applies NaN gradients, and the weights are lost."""
    measure, apply = optimizer.get_grad_norm, optimizer.step_with_ready_grads
    norms: list[Any] = []

    def get_grad_norm() -> Any:
        norms.append(measure())
        return norms[-1]

    def step_with_ready_grads() -> Any:
        return all(map(math.isfinite, norms)) and apply()

    changes = {"get_grad_norm": get_grad_norm, "step_with_ready_grads": step_with_ready_grads}
    return Bindings((optimizer, changes))


def _routers(chunks: list[Any]) -> list[Any]:
    return [module for chunk in chunks for module in chunk.modules() if isinstance(module, Router)]
