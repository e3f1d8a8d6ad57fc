"""Keep the statistics of MoE routers exact, and the same under every layout.

tests/training/test_router_statistics.py fails when upstream no longer needs one of these.
"""

import contextlib
from collections.abc import Iterator

import torch
from megatron.core.distributed.finalize_model_grads import reset_model_temporary_tensors
from megatron.core.transformer.module import MegatronModule
from megatron.core.transformer.moe import router as router_module
from megatron.core.transformer.moe.moe_utils import MoEAuxLossAutoScaler
from megatron.core.transformer.moe.router import Router
from megatron.core.transformer.transformer_layer import TransformerLayer
from torch import Tensor

from pgkit._core.compat.bindings import Bindings


class Routers:
    """The routers of this rank's chunks, as a step or a cast needs them."""

    def __init__(self, chunks: list[MegatronModule]) -> None:
        self._chunks = chunks
        self._routers = [m for chunk in chunks for m in chunk.modules() if isinstance(m, Router)]
        self._counting = [r for r in self._routers if getattr(r, "enable_expert_bias", False)]
        self._z_loss_weight = 1.0

    def keep_in_float32(self) -> None:
        """For a model that the user has cast: bf16 cannot count past 256."""
        for router in self._routers:
            for buffer in router.buffers(recurse=False):
                if buffer.dtype in (torch.float16, torch.bfloat16):
                    buffer.data = buffer.data.float()

    @contextlib.contextmanager
    def spared_by_casts(self) -> Iterator[None]:
        """Give the routers' buffers back their values and dtypes at the end of the block."""
        held = [(r, dict(r.named_buffers(recurse=False))) for r in self._routers]
        yield
        for router, buffers in held:
            for name, buffer in buffers.items():
                setattr(router, name, buffer)

    def reset_counts(self) -> None:
        """Megatron resets them only as a step ends, so a forward pass between steps would count."""
        if self._routers:
            reset_model_temporary_tensors(self._chunks[0].config, self._chunks)

    def bindings(self) -> Bindings:
        """The caller weighs auxiliary losses itself, and calls `begin_pass` within these."""
        stock = router_module.z_loss_func

        def z_loss_func(*args: object, **kwargs: object) -> object:
            return stock(*args, **kwargs) * self._z_loss_weight

        return Bindings(
            (router_module, {"z_loss_func": z_loss_func}),
            *((router, {"calculate_per_token_loss": False}) for router in self._routers),
            *((router, {"enable_expert_bias": True}) for router in self._counting),
        )

    def begin_pass(self, loss_scale: Tensor, own_tokens: int, mean_tokens: float) -> None:
        """Call before a forward pass, and before a backward pass, which may recompute it.

        Megatron averages the z-loss over each rank's tokens and then over the TP and CP ranks,
        though padding leaves them different numbers. And a microbatch of padding alone cannot be
        given its mask, as the auxiliary losses would divide by zero, so it would be counted.

        Args:
            loss_scale: What the gradients of the auxiliary losses are multiplied by.
            own_tokens: The microbatch's tokens that this rank routes, without padding.
            mean_tokens: The mean of that over the TP and CP ranks.
        """
        MoEAuxLossAutoScaler.set_loss_scale(loss_scale)
        self._z_loss_weight = own_tokens / mean_tokens if mean_tokens else 0.0
        for router in self._counting:
            router.enable_expert_bias = mean_tokens > 0


def giving_routers(chunk: MegatronModule, padding_mask: Tensor) -> contextlib.ExitStack:
    """Hand the mask straight to the decoder and its layers.

    `GPTModel` splits it on the first stage only, and block recompute forgets it for the layers that
    it does not recompute.
    """

    def add_mask(module: object, args: object, kwargs: dict[str, object]) -> object:
        return args, kwargs | {"padding_mask": padding_mask}

    hooks = contextlib.ExitStack()
    predicting = chunk.mtp.modules() if getattr(chunk, "mtp_process", False) else ()
    further = [module for module in predicting if isinstance(module, TransformerLayer)]
    for module in (chunk.decoder, *chunk.decoder.layers, *further):
        hooks.enter_context(module.register_forward_pre_hook(add_mask, with_kwargs=True))
    return hooks
