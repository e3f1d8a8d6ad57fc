"""Build, step and offload Megatron models. A `model` is a list of chunks, one per virtual stage."""

import pgkit.upstream.megatron  # noqa: F401
from pgkit.training.build import get_model, unwrap_model, wrap_model
from pgkit.training.configs import init_megatron_optim_config, init_model_parallel_config
from pgkit.training.convert import convert_config, gpt_model_kwargs
from pgkit.training.hooks import HookHandle, register_pre_decoder_hook
from pgkit.training.hybrid_spec import hybrid_stack_spec
from pgkit.training.layer_spec import gpt_layer_spec
from pgkit.training.log_probs import compute_log_probs
from pgkit.training.metrics import Maximum, Minimum
from pgkit.training.offload import (
    load_megatron_optimizer,
    load_megatron_param_and_grad,
    offload_megatron_optimizer,
    offload_megatron_param_and_grad,
)
from pgkit.training.optimizer import get_optimizer
from pgkit.training.packing import pack, unpack
from pgkit.training.parts.encoder import Encoder, Media
from pgkit.training.parts.model import MultimodalModel
from pgkit.training.scheduler import get_scheduler
from pgkit.training.step import StepResult, forward_backward, optimizer_step, train_step
from pgkit.training.timers import FakeTimers
from pgkit.training.values import TokenValues

__all__ = [
    "Encoder",
    "FakeTimers",
    "HookHandle",
    "Maximum",
    "Media",
    "Minimum",
    "MultimodalModel",
    "StepResult",
    "TokenValues",
    "compute_log_probs",
    "convert_config",
    "forward_backward",
    "get_model",
    "get_optimizer",
    "get_scheduler",
    "gpt_layer_spec",
    "gpt_model_kwargs",
    "hybrid_stack_spec",
    "init_megatron_optim_config",
    "init_model_parallel_config",
    "load_megatron_optimizer",
    "load_megatron_param_and_grad",
    "offload_megatron_optimizer",
    "offload_megatron_param_and_grad",
    "optimizer_step",
    "pack",
    "register_pre_decoder_hook",
    "train_step",
    "unpack",
    "unwrap_model",
    "wrap_model",
]
