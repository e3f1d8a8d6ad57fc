"""Patches without which Megatron fails on a collection. `activate()` applies them on every device.

tests/upstream/test_fixes.py fails when upstream no longer needs one.
"""

import copy
import functools
import weakref
from collections.abc import Callable
from typing import Any

import megatron.core.optimizer
import torch
import torch.distributed as dist
from megatron.core.pipeline_parallel import p2p_communication
from megatron.core.pipeline_parallel.p2p_communication import P2PCommunicator
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.moe import moe_utils
from megatron.core.transformer.moe.moe_layer import BaseMoELayer
from torch import Tensor

from pgkit.protocols import Chunk
from pgkit.upstream.bindings import Change, with_distributed
from pgkit.upstream.megatron.versions import has_transformer_engine
from pgkit.upstream.patches import Feature, Scope, models_with, patch, under, wrapping

_DDP = ".distributed:DistributedDataParallel"
_MOE_MODELS = models_with(lambda config: config.num_moe_experts)


@patch("glue", Scope.ACTIVATE, adds=(".transformer.moe.moe_utils:te_general_gemm",), before=(0, 17))
def router_without_transformer_engine() -> list[Change]:
    """Defines `te_general_gemm`, which the MoE router names and only Transformer Engine has."""
    return [] if hasattr(moe_utils, "te_general_gemm") else [(moe_utils, {"te_general_gemm": None})]


@wrapping(
    "glue",
    Scope.ACTIVATE,
    ".transformer.multi_latent_attention:QuantizedTensor",
    since=(0, 20),
    needed_by=models_with(lambda config: config.multi_latent_attention),
)
def latent_attention_without_transformer_engine(stock: Any) -> object:
    """Lets no tensor be of a class that latent attention tests for, and that is `None` without
    Transformer Engine."""
    return () if stock is None else stock


@wrapping(
    "glue",
    Scope.ACTIVATE,
    ".transformer.multi_token_prediction:is_inference_column_parallel_linear",
    since=(0, 20),
    needed_by=models_with(lambda config: config.mtp_num_layers),
)
def prediction_without_transformer_engine(stock: Any) -> object:
    """Lets no layer be of the classes that multi-token prediction tests for, and that are mocks
    without Transformer Engine."""
    return stock if has_transformer_engine() else lambda module: False


@wrapping(
    "glue",
    Scope.ACTIVATE,
    ".models.backends:WrappedTorchNorm.__new__",
    needed_by=models_with(lambda config: config.sequence_parallel),
)
def sequence_parallel_norm(stock: Any) -> object:
    """Builds torch's norms under sequence parallelism, where Megatron refuses them, and has their
    gradients summed over TP."""

    def build(
        cls: type, config: TransformerConfig, *args: object, **kwargs: object
    ) -> torch.nn.Module:
        unsplit = copy.copy(config)
        unsplit.sequence_parallel = False
        norm: torch.nn.Module = stock(cls, unsplit, *args, **kwargs)
        for parameter in norm.parameters():
            vars(parameter)["sequence_parallel"] = config.sequence_parallel  # sum grads over TP
        return norm

    return staticmethod(build)


def _sends_gradient_first() -> bool:
    """Have Megatron queue an activation and a gradient for one peer, and send neither."""
    unsent = {"P2POp": lambda _, tensor, *rest: tensor, "batch_isend_irecv": list}
    with two_stage_message_order.apply(with_distributed(p2p_communication, **unsent)):
        queued = p2p_communication._batched_p2p_ops(
            tensor_send_prev="gradient",
            tensor_send_next="activation",
            tensor_recv_prev=None,
            tensor_recv_next=None,
            group=None,
            prev_pipeline_rank=1,
            next_pipeline_rank=1,
        )
    return bool(queued == ["gradient", "activation"])


@patch(
    "glue",
    Scope.ACTIVATE,
    *under(
        ".pipeline_parallel.p2p_communication:",
        "_batched_p2p_ops",
        "P2PCommunicator._communicate_shapes",
    ),
    before=(0, 20),
    needed_by=models_with(lambda config: config.pipeline_model_parallel_size == 2),
)
def two_stage_message_order() -> list[Change]:
    """Sends messages between two stages in the order in which they are received, if a dry run shows
    that Megatron does not. It would swap activations and gradients."""
    if not _sends_gradient_first():
        return []
    stock_tensors = p2p_communication._batched_p2p_ops
    stock_shapes = P2PCommunicator._communicate_shapes

    def tensors(*, tensor_send_prev: object, tensor_send_next: object, **rest: object) -> object:
        if rest["prev_pipeline_rank"] == rest["next_pipeline_rank"]:
            tensor_send_prev, tensor_send_next = tensor_send_next, tensor_send_prev
        return stock_tensors(
            tensor_send_prev=tensor_send_prev, tensor_send_next=tensor_send_next, **rest
        )

    def shapes(
        self: P2PCommunicator, send_next: object, send_prev: object, *receives: bool
    ) -> object:
        if self.prev_rank == self.next_rank and not self.config.use_ring_exchange_p2p:
            send_next, send_prev = send_prev, send_next
        return stock_shapes(self, send_next, send_prev, *receives)

    return [
        (p2p_communication, {"_batched_p2p_ops": tensors}),
        (P2PCommunicator, {"_communicate_shapes": shapes}),
    ]


@patch(
    "glue",
    Scope.ACTIVATE,
    ".optimizer:torch",
    needed_by=Feature((".optimizer:get_megatron_optimizer",)),
)
def optimizer_on_part_of_the_world(members: Callable[[], dist.ProcessGroup | None]) -> list[Change]:
    """Gathers an optimizer's parameter groups over the collection, and not over the whole world."""

    def over_members(name: str, place: int) -> Callable[..., object]:
        def call(*args: object, **kwargs: object) -> object:
            if len(args) <= place and kwargs.get("group") is None and (group := members()):
                kwargs["group"] = group
            return getattr(dist, name)(*args, **kwargs)

        return call

    places = {"get_world_size": 0, "all_gather_object": 2}  # of the group among the arguments
    names = {name: over_members(name, place) for name, place in places.items()}
    return [with_distributed(megatron.core.optimizer, **names)]


def mark_experts(chunk: torch.nn.Module) -> None:
    """Have DDP reduce experts over their own groups, where those differ from the dense ones."""
    for layer in chunk.modules():
        if isinstance(layer, BaseMoELayer):
            settings = layer.config
            if settings.expert_tensor_parallel_size != settings.tensor_model_parallel_size:
                for parameter in layer.experts.parameters():
                    parameter.allreduce = parameter.sequence_parallel = False


@wrapping("glue", Scope.ACTIVATE, f"{_DDP}.__init__", needed_by=_MOE_MODELS)
def expert_gradient_groups(stock: Any) -> object:
    """Has DDP reduce experts over their own groups when expert TP differs from TP. Megatron sums
    their biases over TP, and before 0.19 reduces them as dense weights when EP is 1."""

    @functools.wraps(stock)
    def wrap(
        self: object, config: object, ddp_config: object, module: Chunk, *args: object, **kw: object
    ) -> None:
        mark_experts(module)
        stock(self, config, ddp_config, module, *args, **kw)

    return wrap


@wrapping(
    "glue", Scope.ACTIVATE, ".transformer.moe.experts:SequentialMLP.__init__", needed_by=_MOE_MODELS
)
def lone_expert_bias(stock: Any) -> object:
    """Skips an expert's reduction over one rank when EP and expert TP are 1. It gives a view, to
    which the expert adds its bias in place, and autograd refuses that."""

    @functools.wraps(stock)
    def build(self: Any, *args: object, **kwargs: object) -> None:
        stock(self, *args, **kwargs)
        for expert in self.local_experts:
            expert.linear_fc2.explicit_expert_comm = True

    return build


@wrapping("glue", Scope.ACTIVATE, f"{_DDP}._make_backward_post_hook", needed_by=Feature())
def collectable_ddp(stock: Any) -> object:
    """Makes DDP's gradient hooks hold it weakly. Before 0.21 an MoE layer keeps its last graph,
    which holds the hooks, so the model and its groups would never be freed."""

    def make_hook(self: object, parameter: torch.nn.Parameter) -> Callable[..., None]:
        ddp, hook = weakref.ref(self), stock(weakref.proxy(self), parameter)
        return lambda *unused: None if ddp() is None else hook()

    return make_hook


@wrapping(
    "glue",
    Scope.ACTIVATE,
    ".transformer.moe.router:TopKRouter._apply_expert_bias",
    needed_by=models_with(lambda config: config.moe_router_enable_expert_bias),
)
def expert_bias_with_padding(stock: Any) -> object:
    """Applies a padding mask before tokens are counted for the expert bias, since Megatron before
    0.20 lines the mask up with the experts."""

    def count(self: Any, routing_map: Tensor, padding_mask: Tensor | None = None) -> None:
        if self.enable_expert_bias and padding_mask is not None and routing_map.dtype == torch.bool:
            routing_map, padding_mask = routing_map & ~padding_mask.reshape(-1, 1), None
        stock(self, routing_map, padding_mask)

    return count


@patch("glue", Scope.ACTIVATE, adds=("torch.distributed:ProcessGroup.__deepcopy__",))
def copyable_groups() -> list[Change]:
    """Lets a group copy to itself, since modules keep groups and `copy.deepcopy` refuses them."""
    return [(dist.ProcessGroup, {"__deepcopy__": lambda group, memo: group})]
