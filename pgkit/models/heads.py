"""A head, such as a value head, in the place of a `GPTModel`'s output layer."""

import contextlib
from typing import Any

import torch
from megatron.core.tensor_parallel import gather_from_sequence_parallel_region
from megatron.core.transformer.module import MegatronModule

from pgkit.upstream.megatron.wrappers import unwrap


class ScoreHead(torch.nn.Linear):
    """transformers' `score`. It gives every token's scores on every TP rank."""

    gather_output = False  # Megatron asks its output layer

    def __init__(self, model: MegatronModule, labels: int, *, bias: bool, dropout: float) -> None:
        super().__init__(model.config.hidden_size, labels, bias)
        self.dropout, self.tp_group = torch.nn.Dropout(dropout), model.pg_collection.tp
        self.sequence_parallel = model.config.sequence_parallel
        for parameter in self.parameters():
            vars(parameter)["sequence_parallel"] = self.sequence_parallel

    def forward(self, input: torch.Tensor, **unused: object) -> Any:
        scores = super().forward(self.dropout(input))
        if self.sequence_parallel:
            scores = gather_from_sequence_parallel_region(scores, False, self.tp_group)
        return scores, None


def own_head(chunk: torch.nn.Module) -> torch.nn.Module | None:
    """The chunk's output layer, unless it is Megatron's projection onto the vocabulary."""
    model = unwrap(chunk)
    head = getattr(model, "output_layer", None)
    if not isinstance(head, torch.nn.Module):
        return None
    vocabulary = getattr(model, "vocab_size", None)
    is_stock = _is_parallel_linear(head) and getattr(head, "output_size", vocabulary) == vocabulary
    return None if is_stock else head


def replicated_parameters(head: torch.nn.Module) -> list[torch.nn.Parameter]:
    """Those that Megatron takes to be the same on all TP ranks, and does nothing to make so."""
    return [
        parameter
        for module in head.modules()
        if not _is_parallel_linear(module)
        for parameter in module.parameters(recurse=False)
        if not getattr(parameter, "tensor_model_parallel", False)
    ]


def adopt_head(chunk: torch.nn.Module) -> None:
    """Make a head the model's own output layer. It does not communicate, and may be repeated.

    `Float16Module` accepts an `output_layer` and never calls it. And the last stage of a tied model
    takes any output layer's weight for its copy of the embedding.
    """
    model, wrapper = unwrap(chunk), chunk
    while wrapper is not model:
        if "output_layer" in wrapper._modules and getattr(model, "post_process", False):
            model.add_module("output_layer", wrapper._modules.pop("output_layer"))
        wrapper = wrapper.get_submodule("module")
    head = own_head(model)
    if head is None or not is_tied(model) or model.pre_process:
        return
    if not any(getattr(parameter, "shared_embedding", False) for parameter in head.parameters()):
        untie(model)


def is_tied(model: object) -> bool:
    shares = getattr(model, "share_embeddings_and_output_weights", False)
    return shares and vars(model).get("shared_embedding_or_output_weight") is not _nothing


def untie(model: MegatronModule) -> None:
    """Stop one end of a pipeline from summing its weight's gradient with, and saving as, the other.

    `share_embeddings_and_output_weights` stays, as it does on a single stage, so that the model
    describes itself alike under every layout.
    """
    model.shared_embedding_or_output_weight = _nothing
    model.tie_embeddings_and_output_weights_state_dict = _nothing


def feeding_head_its_dtype(chunk: torch.nn.Module) -> contextlib.AbstractContextManager[object]:
    """A linear head that is added after `Float16Module` has cast the model is still in fp32."""
    head = own_head(chunk)
    if not isinstance(head, torch.nn.Linear) or head.weight.dtype != torch.float32:
        return contextlib.nullcontext()
    return head.register_forward_pre_hook(lambda _, args: args and (args[0].float(), *args[1:]))


def _is_parallel_linear(module: torch.nn.Module) -> bool:
    """Megatron's own, or its subclass of Transformer Engine's."""
    kinds = (kind for kind in type(module).__mro__ if kind.__module__.startswith("megatron."))
    return any("ParallelLinear" in kind.__name__ for kind in kinds)


def _nothing(*args: object, **kwargs: object) -> None:
    return None
