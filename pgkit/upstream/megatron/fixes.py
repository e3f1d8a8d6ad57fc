"""Megatron behaviour that `activate()` corrects on every device.

Each fix says what upstream does. tests/upstream/test_fixes.py fails when upstream stops doing it.
"""

import copy
import functools
import weakref
from collections.abc import Callable

import megatron.core.optimizer
import torch
import torch.distributed as dist
from megatron.core.distributed import DistributedDataParallel
from megatron.core.pipeline_parallel import p2p_communication
from megatron.core.pipeline_parallel.p2p_communication import P2PCommunicator
from megatron.core.transformer import (
    TransformerConfig,
    multi_latent_attention,
    multi_token_prediction,
)
from megatron.core.transformer.moe import moe_utils
from megatron.core.transformer.moe.experts import SequentialMLP
from megatron.core.transformer.moe.moe_layer import BaseMoELayer
from megatron.core.transformer.moe.router import TopKRouter
from torch import Tensor

from pgkit.protocols import Chunk
from pgkit.upstream.bindings import Bindings, Change, with_distributed
from pgkit.upstream.megatron.corrections import all_corrections
from pgkit.upstream.megatron.padding import inert_padding
from pgkit.upstream.megatron.resuming import resumable_optimizer
from pgkit.upstream.megatron.versions import HAS_TRANSFORMER_ENGINE

try:
    from megatron.core.ops.norm.torch_norm import WrappedTorchNorm
except ModuleNotFoundError:  # its home before 0.21
    from megatron.core.transformer.torch_norm import WrappedTorchNorm


def router_without_transformer_engine() -> list[Change]:
    """The MoE router names `te_general_gemm`, which only Transformer Engine defines."""
    return [] if hasattr(moe_utils, "te_general_gemm") else [(moe_utils, {"te_general_gemm": None})]


def latent_attention_without_transformer_engine() -> list[Change]:
    """It asks whether tensors are of a class that is `None` without Transformer Engine."""
    absent = vars(multi_latent_attention).get("QuantizedTensor", ()) is None
    return [(multi_latent_attention, {"QuantizedTensor": ()})] if absent else []


def prediction_without_transformer_engine() -> list[Change]:
    """Its layers ask whether a linear is of classes that are mocks without Transformer Engine."""
    name = "is_inference_column_parallel_linear"
    fails = name in vars(multi_token_prediction) and not HAS_TRANSFORMER_ENGINE
    return [(multi_token_prediction, {name: lambda module: False})] if fails else []


def sequence_parallel_norm() -> list[Change]:
    """torch's norms are refused under sequence parallelism, though they need only a mark."""
    stock = WrappedTorchNorm.__new__

    def build(
        cls: type, config: TransformerConfig, *args: object, **kwargs: object
    ) -> torch.nn.Module:
        unsplit = copy.copy(config)
        unsplit.sequence_parallel = False
        norm: torch.nn.Module = stock(cls, unsplit, *args, **kwargs)
        for parameter in norm.parameters():
            vars(parameter)["sequence_parallel"] = config.sequence_parallel  # sum grads over TP
        return norm

    return [(WrappedTorchNorm, {"__new__": staticmethod(build)})]


def _sends_gradient_first() -> bool:
    """Have Megatron queue an activation and a gradient for one peer, and send neither."""
    unsent = {"P2POp": lambda _, tensor, *rest: tensor, "batch_isend_irecv": list}
    with Bindings(with_distributed(p2p_communication, **unsent)):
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


def two_stage_message_order() -> list[Change]:
    """With two stages, previous and next are one peer, and messages match in the order sent.

    Before 0.20 the gradient is sent before the activation, but the activation is received first.
    """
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


def optimizer_on_part_of_the_world(members: Callable[[], dist.ProcessGroup]) -> list[Change]:
    """Building an optimizer gathers parameter-group keys over the whole world."""

    def size(group: dist.ProcessGroup | None = None) -> int:
        return (group or members()).size()

    def gather(gathered: list[object], own: object, group: dist.ProcessGroup | None = None) -> None:
        dist.all_gather_object(gathered, own, group or members())

    names = {"get_world_size": size, "all_gather_object": gather}
    return [with_distributed(megatron.core.optimizer, **names)]


def mark_experts(chunk: torch.nn.Module) -> None:
    """Have DDP reduce experts over their own groups, where those differ from the dense ones."""
    for layer in chunk.modules():
        if isinstance(layer, BaseMoELayer):
            settings = layer.config
            if settings.expert_tensor_parallel_size != settings.tensor_model_parallel_size:
                for parameter in layer.experts.parameters():
                    parameter.allreduce = parameter.sequence_parallel = False


def expert_gradient_groups() -> list[Change]:
    """An expert's output bias is summed over TP, whose ranks may hold different experts.

    And with EP 1, older releases reduce experts as dense weights even if expert TP differs.
    """
    stock = DistributedDataParallel.__init__

    @functools.wraps(stock)
    def wrap(
        self: object, config: object, ddp_config: object, module: Chunk, *args: object, **kw: object
    ) -> None:
        mark_experts(module)
        stock(self, config, ddp_config, module, *args, **kw)

    return [(DistributedDataParallel, {"__init__": wrap})]


def lone_expert_bias() -> list[Change]:
    """With EP and expert TP both 1, an expert adds its bias in place to a view, which autograd
    refuses. The view comes from a reduction over one rank, which this skips."""
    stock = SequentialMLP.__init__

    @functools.wraps(stock)
    def build(self: SequentialMLP, *args: object, **kwargs: object) -> None:
        stock(self, *args, **kwargs)
        for expert in self.local_experts:
            expert.linear_fc2.explicit_expert_comm = True

    return [(SequentialMLP, {"__init__": build})]


def collectable_ddp() -> list[Change]:
    """DDP's gradient hooks hold DDP, and an MoE layer keeps its last graph, which holds the hooks.

    The collector cannot see through a graph, so such a model and its groups are never freed.
    Where the layer lets go of its graph, a weak hook changes nothing.
    """
    stock = DistributedDataParallel._make_backward_post_hook

    def make_hook(self: object, parameter: torch.nn.Parameter) -> Callable[..., None]:
        ddp, hook = weakref.ref(self), stock(weakref.proxy(self), parameter)
        return lambda *unused: None if ddp() is None else hook()

    return [(DistributedDataParallel, {"_make_backward_post_hook": make_hook})]


def expert_bias_with_padding() -> list[Change]:
    """Before 0.20, counting tokens for the expert bias lines a padding mask up with experts.

    Applying the mask beforehand is right whichever way Megatron would have read it.
    """
    stock = TopKRouter._apply_expert_bias

    def count(self: TopKRouter, routing_map: Tensor, padding_mask: Tensor | None = None) -> None:
        if self.enable_expert_bias and padding_mask is not None and routing_map.dtype == torch.bool:
            routing_map, padding_mask = routing_map & ~padding_mask.reshape(-1, 1), None
        stock(self, routing_map, padding_mask)

    return [(TopKRouter, {"_apply_expert_bias": count})]


def copyable_groups() -> list[Change]:
    """Modules keep process groups as attributes, and a group refuses `copy.deepcopy`."""
    return [(dist.ProcessGroup, {"__deepcopy__": lambda group, memo: group})]


def all_fixes(members: Callable[[], dist.ProcessGroup]) -> Bindings:
    """`members` gives the group of all ranks of the active collection."""
    return Bindings(
        *router_without_transformer_engine(),
        *latent_attention_without_transformer_engine(),
        *prediction_without_transformer_engine(),
        *sequence_parallel_norm(),
        *two_stage_message_order(),
        *optimizer_on_part_of_the_world(members),
        *expert_gradient_groups(),
        *lone_expert_bias(),
        *collectable_ddp(),
        *expert_bias_with_padding(),
        *copyable_groups(),
        *inert_padding(),
        *resumable_optimizer(),
        *all_corrections(),
    )
