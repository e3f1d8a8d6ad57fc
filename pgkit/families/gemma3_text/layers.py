"""Gemma 3's layer."""

from typing import Any

import torch
from megatron.core.models.common.embeddings import RotaryEmbedding
from megatron.core.transformer.transformer_block import TransformerBlockSubmodules
from megatron.core.transformer.transformer_layer import TransformerLayer

from pgkit.models.layers.norms import ZeroCenteredNorm, use_zero_centered_norms
from pgkit.protocols import Config


def adapt(block: TransformerBlockSubmodules, config: Config, first: int, **options: float) -> None:
    use_zero_centered_norms(block)
    for spec in block.layer_specs:
        spec.module = Gemma3Layer
        spec.params |= options


class Gemma3Layer(TransformerLayer):  # type: ignore[misc]
    """It normalises the outputs of attention and of the MLP too.

    The first layer scales its input. A layer with a window has its own, unscaled rotary embedding.
    """

    def __init__(self, *args: object, window_rotary_base: float, **kwargs: object) -> None:
        super().__init__(*args, **kwargs)
        config, attention = self.config, self.self_attention
        if self.layer_number == 1:
            self.register_forward_pre_hook(self._scale_input, with_kwargs=True)
        size, epsilon = config.hidden_size, config.layernorm_epsilon
        self.post_attention_layernorm = ZeroCenteredNorm(config, size, epsilon)
        self.post_mlp_layernorm = ZeroCenteredNorm(config, size, epsilon)
        for part in (attention, self.mlp):
            part.register_forward_hook(self._normalise_output)
        if attention.core_attention.scale_mask_softmax.window_size:
            cp = attention.pg_collection.cp
            self.window_rotary = RotaryEmbedding(
                config.kv_channels, 1.0, rotary_base=window_rotary_base, cp_group=cp
            )
            attention.register_forward_pre_hook(self._turn_by_own_base, with_kwargs=True)

    def _scale_input(self, _layer: object, args: Any, kwargs: dict[str, Any]) -> Any:
        hidden = args[0] if args else kwargs["hidden_states"]
        scaled = hidden * torch.tensor(self.config.hidden_size**0.5, dtype=hidden.dtype)
        return ((scaled, *args[1:]), kwargs) if args else (args, kwargs | {"hidden_states": scaled})

    def _normalise_output(self, part: object, _inputs: object, outputs: Any) -> object:
        norm = self.post_mlp_layernorm if part is self.mlp else self.post_attention_layernorm
        output, bias = outputs
        return norm(output if bias is None else output + bias), None

    def _turn_by_own_base(self, attention: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        packed = kwargs.get("packed_seq_params") is not None
        parts = 1 if packed else attention.pg_collection.cp.size()
        angles = self.window_rotary(len(kwargs["rotary_pos_emb"]) * parts, packed_seq=packed)
        return args, kwargs | {"rotary_pos_emb": angles}
