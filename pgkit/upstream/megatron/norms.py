"""Norms that Megatron lacks, or has only with Transformer Engine."""

import torch
from megatron.core import tensor_parallel
from torch import Tensor
from torch.distributed import ProcessGroup
from torch.nn.functional import rms_norm

from pgkit.protocols import Config


class ZeroCenteredNorm(torch.nn.Module):
    def __init__(self, config: Config, hidden_size: int, eps: float, **unused: object) -> None:
        super().__init__()
        self.eps, self.weight = eps, torch.nn.Parameter(torch.zeros(hidden_size))
        vars(self.weight)["sequence_parallel"] = config.sequence_parallel

    def forward(self, hidden: Tensor) -> Tensor:
        scale = 1 + self.weight.float()
        return rms_norm(hidden.float(), scale.shape, scale, self.eps).type_as(hidden)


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


class NormOfOwnHeads(torch.nn.Module):
    """One weight for all heads, of which each TP rank has its own. It gives fp32."""

    def __init__(self, size: int, eps: float, tp: ProcessGroup) -> None:
        super().__init__()
        self.eps, self.weight, self.tp_group = eps, torch.nn.Parameter(torch.ones(size)), tp

    def forward(self, heads: Tensor) -> Tensor:
        weight = tensor_parallel.copy_to_tensor_model_parallel_region(self.weight, self.tp_group)
        return rms_norm(heads.float(), weight.shape, weight.float(), self.eps)
