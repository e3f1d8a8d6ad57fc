"""A norm that Megatron has only with Transformer Engine."""

import torch
from megatron.core.transformer.transformer_block import TransformerBlockSubmodules
from torch import Tensor
from torch.nn.functional import rms_norm

from pgkit.protocols import Config


class ZeroCenteredNorm(torch.nn.Module):
    """An RMS norm that multiplies by one more than its weight."""

    def __init__(self, config: Config, hidden_size: int, eps: float, **unused: object) -> None:
        super().__init__()
        self.eps, self.weight = eps, torch.nn.Parameter(torch.zeros(hidden_size))
        vars(self.weight)["sequence_parallel"] = config.sequence_parallel

    def forward(self, hidden: Tensor) -> Tensor:
        scale = 1 + self.weight.float()
        return rms_norm(hidden.float(), scale.shape, scale, self.eps).type_as(hidden)


def use_zero_centered_norms(block: TransformerBlockSubmodules) -> None:
    """Replace the norms of each layer, those of its queries and keys, and the final one."""
    block.layer_norm = ZeroCenteredNorm
    for spec in block.layer_specs:
        layer, attention = spec.submodules, spec.submodules.self_attention.submodules
        layer.input_layernorm = layer.pre_mlp_layernorm = ZeroCenteredNorm
        attention.q_layernorm = attention.k_layernorm = ZeroCenteredNorm
