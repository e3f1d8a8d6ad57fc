"""What pgkit asks of Megatron's objects, for type checkers. Megatron ships no types of its own."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol

import torch
from megatron.core.distributed import DistributedDataParallelConfig
from megatron.core.transformer.transformer_block import TransformerBlock
from torch import Tensor

Model = torch.nn.Module | Sequence[torch.nn.Module]
OutputFn = Callable[[Tensor, Tensor], Tensor]
LossFn = Callable[[Any, Mapping[str, Any]], Tensor | tuple[Tensor, Mapping[str, object]]]


class SeveralParts:
    """Marks a `MultimodalModel`, so that a function which takes only chunks can say so."""


class Config(Protocol):
    """The fields of `TransformerConfig` that a step and a witness read."""

    num_layers: int
    hidden_size: int
    params_dtype: torch.dtype
    fp16: bool
    bf16: bool
    attention_dropout: float
    transformer_impl: str
    calculate_per_token_loss: bool
    sequence_parallel: bool
    tensor_model_parallel_size: int
    pipeline_model_parallel_size: int
    virtual_pipeline_model_parallel_size: int | None
    microbatch_group_size_per_vp_stage: int
    mtp_num_layers: int | None
    num_moe_experts: int | None
    moe_layer_freq: int | list[int]
    moe_router_topk: int
    moe_token_dispatcher_type: str
    moe_pad_expert_input_to_capacity: bool
    moe_router_load_balancing_type: str | list[str]
    moe_router_enable_expert_bias: bool
    moe_router_bias_update_rate: float
    moe_shared_expert_overlap: bool
    multi_latent_attention: bool
    attention_output_gate: bool


class Chunk(torch.nn.Module):
    """One virtual stage of a model, wrapped or not. A `Protocol` could not extend `Module`."""

    config: Config
    decoder: TransformerBlock
    output_layer: torch.nn.Module
    max_sequence_length: int
    shared_embedding_or_output_weight: Callable[[], Tensor | None]
    # Only in DDP.
    ddp_config: DistributedDataParallelConfig
    zero_grad_buffer: Callable[[], None]
    finish_grad_sync: Callable[[], None]
    broadcast_params: Callable[[], None]


class Optimizer(Protocol):
    """Megatron's optimizer, or a wrapper of the user's around one."""

    def step(self) -> tuple[bool, float | None, int | None]: ...
    def zero_grad(self) -> None: ...
    def get_loss_scale(self) -> Tensor: ...
