"""Transformer Engine's attention, with torch's for a call that has no fused kernel.

Whether there is one depends on the GPU, and on the versions of cuDNN and FlashAttention. Without
it the library would keep every score, or raise. It finds out before it computes or sends anything.
"""

import contextlib
import copy
import functools
import logging
from typing import Any

import torch
from megatron.core.transformer.enums import AttnMaskType
from torch import Tensor

from pgkit.models.layers.attention import TorchAttention

_NO_BACKEND = "No dot product attention backend"  # how the library's error begins
_log = logging.getLogger("pgkit.training")


@functools.cache
def with_fallback(engine_class: type) -> type:
    """A subclass of Megatron's `TEDotProductAttention`, which exists only with the library."""
    return type("EngineAttention", (_FallsBack, engine_class), {"__module__": __name__})


class _FallsBack(torch.nn.Module):
    config: Any
    current_max_attn_logits: Tensor | None

    def __init__(self, config: Any, *args: object, **kwargs: object) -> None:
        super().__init__(config, *args, **kwargs)
        # It has no state of its own, so it is kept out of the module's children.
        vars(self)["_torch_attention"] = _without_sinks(config, *args, **kwargs)

    def forward(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attention_mask: Tensor | None,
        attn_mask_type: AttnMaskType,
        attention_bias: Tensor | None = None,
        packed_seq_params: object = None,
        **more: object,
    ) -> Any:
        inputs = (query, key, value, attention_mask, attn_mask_type, attention_bias)
        torch_can = attention_bias is None and "padding" not in attn_mask_type.name
        try:
            with contextlib.ExitStack() as undo:
                if torch_can and (unfused := self._modules.get("unfused_attention")):
                    undo.enter_context(unfused.register_forward_pre_hook(_decline))
                return super().forward(*inputs, packed_seq_params, **more)
        except ValueError as error:
            if not (torch_can and str(error).startswith(_NO_BACKEND)):
                raise
        _warn_once()
        stand_in = vars(self)["_torch_attention"]
        return attend_for(self, stand_in, query, key, value, attn_mask_type, packed_seq_params)


def is_engine_attention(module: object) -> bool:
    return any(kind.__name__ == "TEDotProductAttention" for kind in type(module).__mro__)


def stand_in_for(attention: Any) -> TorchAttention:
    """For the `core_attention` of Megatron's `SelfAttention`, or of its latent one."""
    config = attention.config
    return vars(attention.core_attention).get("_torch_attention") or _without_sinks(
        config,
        attention.layer_number,
        attention.attn_mask_type,
        attention.attention_type,
        softmax_scale=getattr(attention, "softmax_scale", config.softmax_scale),
        pg_collection=attention.pg_collection,
    )


def _without_sinks(config: Any, *args: object, **kwargs: object) -> TorchAttention:
    config = copy.copy(config)
    config.softmax_type = "vanilla"  # each call lends it those of the library's module
    return TorchAttention(config, *args, **kwargs)


def attend_for(
    engine: Any,
    stand_in: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask_type: AttnMaskType,
    packed: object,
) -> Tensor:
    sinks = getattr(engine, "softmax_offset", None)
    # The parameter itself, since torch's attention gives each CP rank only its own share.
    vars(stand_in)["softmax_offset"] = engine._parameters.get("softmax_offset", sinks)
    stand_in.train(engine.training)
    stand_in.current_max_attn_logits = getattr(engine, "current_max_attn_logits", None)
    # The library, too, reads no mask unless the type says so.
    context: Tensor = stand_in(query, key, value, None, mask_type, None, packed)
    engine.current_max_attn_logits = stand_in.current_max_attn_logits
    return context


def _decline(*unused: object) -> None:
    raise ValueError(_NO_BACKEND)


@functools.cache
def _warn_once() -> None:
    _log.warning(
        "Transformer Engine has no fused attention for this call on this GPU, so torch's runs it. "
        "NVTE_DEBUG=1 NVTE_DEBUG_LEVEL=2 shows why."
    )
