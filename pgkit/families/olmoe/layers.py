"""OLMoE's layer."""

import torch
from megatron.core import tensor_parallel
from megatron.core.transformer.transformer_block import TransformerBlockSubmodules
from megatron.core.transformer.transformer_layer import TransformerLayer
from torch import Tensor
from torch.distributed import ProcessGroup

from pgkit.protocols import Config


def adapt(block: TransformerBlockSubmodules, config: Config, first: int) -> None:
    for spec in block.layer_specs:
        spec.module = OlmoeLayer


class OlmoeLayer(TransformerLayer):  # type: ignore[misc]
    """It normalises all query heads together, and all key heads."""

    def __init__(self, *args: object, **kwargs: object) -> None:
        super().__init__(*args, **kwargs)
        config, attention = self.config, self.self_attention
        tp = attention.pg_collection.tp
        counts = {"q_layernorm": config.num_attention_heads, "k_layernorm": config.num_query_groups}
        for name, heads in counts.items():
            norm = NormOverHeads(heads, config.kv_channels, config.layernorm_epsilon, tp)
            vars(norm.weight).update(vars(getattr(attention, name).weight))
            setattr(attention, name, norm)


class NormOverHeads(torch.nn.Module):
    """Every TP rank has the whole weight. Megatron sums the gradients of a query or key norm."""

    def __init__(self, heads: int, size: int, eps: float, tp: ProcessGroup) -> None:
        super().__init__()
        self.eps, self.weight = eps, torch.nn.Parameter(torch.ones(heads * size))
        self.tp_group, self._first = tp, tp.rank() * heads // tp.size()

    def forward(self, heads: Tensor) -> Tensor:
        """Takes [..., this rank's heads, size]. Ranks that share a head repeat it equally often."""
        square, tp = heads.float().square().mean((-2, -1), keepdim=True), self.tp_group
        total = tensor_parallel.reduce_from_tensor_model_parallel_region(square, group=tp)
        mean = tensor_parallel.copy_to_tensor_model_parallel_region(total, group=tp) / tp.size()
        own = self.weight.view(-1, heads.size(-1)).narrow(0, self._first, heads.size(-2))
        normalised: Tensor = own * (heads * (mean + self.eps).rsqrt()).type_as(heads)
        return normalised
