"""Megatron's stack of hybrid layers, with what its `TransformerBlock` does and it does not."""

import contextlib
import copy
from typing import Any

from megatron.core import tensor_parallel
from megatron.core.ssm.mamba_block import MambaStack
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.transformer_block import get_num_layers_to_build
from megatron.core.transformer.transformer_layer import get_transformer_layer_offset

from pgkit.upstream.megatron.mamba import final_norm_of_hybrid


class Stack(MambaStack):  # type: ignore[misc]
    """From 0.18 on, its base is also named `HybridStack`."""

    def __init__(self, config: TransformerConfig, submodules: Any, norm: type, **options: Any):
        submodules = copy.copy(submodules)
        submodules.final_norm = norm
        with final_norm_of_hybrid(norm):
            super().__init__(config, submodules, **options)
        for (
            layer
        ) in self.layers:  # DDP's buckets take modules to be listed in the order that they run
            if "mixer" in layer._modules:
                layer._modules["mixer"] = layer._modules.pop("mixer")

    def _select_layers_for_pipeline_parallel(self, symbols: list[str]) -> tuple[int, list[str]]:
        """Only 0.16 calls this. Its own drops the layers that do not divide by the stages."""
        stage = self.pp_group.rank()
        first = get_transformer_layer_offset(self.config, None, stage)
        return first, symbols[first : first + get_num_layers_to_build(self.config, None, stage)]

    def forward(self, *args: object, **kwargs: object) -> object:
        # Each TP rank has other tokens then, so it needs other dropout masks.
        forks = self.config.sequence_parallel
        with tensor_parallel.get_cuda_rng_tracker().fork() if forks else contextlib.nullcontext():
            return super().forward(*args, **kwargs)


def with_epsilon(norm: Any) -> type:
    """Before 0.19, a Mamba layer does not tell its norm the config's epsilon."""

    def build(_: type, config: TransformerConfig, hidden_size: int, **unused: object) -> object:
        return norm(config=config, hidden_size=hidden_size, eps=config.layernorm_epsilon)

    return type("NormWithEpsilon", (), {"__new__": build})
