"""Stop a model before its output layer, and take over the loss of its prediction layers."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from megatron.core import tensor_parallel
from megatron.core.transformer import multi_token_prediction
from torch import Tensor

from pgkit.upstream.bindings import Change, temporarily, with_distributed
from pgkit.upstream.megatron.language_models import (
    CLASSES,
    LanguageModel,
    is_hybrid,
    of_hybrid,
    stock_class,
)
from pgkit.upstream.megatron.padding import hides_padding
from pgkit.upstream.megatron.versions import MEGATRON
from pgkit.upstream.patches import Patch, Scope, patch

_METHODS = ("forward", "_postprocess", "compute_language_model_loss", "_scale_logits")
Head = Callable[[Tensor, Tensor], Tensor]
_BEFORE_LOGITS = Patch(
    "ending_in",
    "glue",
    Scope.STEP,
    "Stops a model before its logits, and takes over the loss of multi-token prediction.",
    (".models.gpt:GPTModel._postprocess",),
    where_present=of_hybrid("forward"),
)


def has_plain_logits(model: Any) -> bool:
    """Whether its logits are just hidden states times a weight, and no other code looks at them."""
    while not isinstance(model, CLASSES) and hasattr(model, "module"):
        if model._forward_hooks:  # on DDP, or on the wrapper for 16 bits
            return False
        model = model.module
    layer: Any = getattr(model, "output_layer", None)
    if not isinstance(model, CLASSES) or type(layer) is not tensor_parallel.ColumnParallelLinear:
        return False
    config, kind = model.config, type(model)
    return not (
        any(getattr(kind, n, None) is not getattr(stock_class(kind), n, None) for n in _METHODS)
        or vars(model).keys() & _METHODS
        or model._forward_hooks
        or "forward" in vars(layer)
        or not all(map(hides_padding, layer._forward_hooks.values()))
        or layer._backward_hooks
        or layer._backward_pre_hooks
        or layer.bias is not None
        or layer.output_size != model.vocab_size
        or getattr(layer, "output_dtype", None)
        or config.defer_embedding_wgrad_compute
        or config.enable_autocast
        or config.config_logger_dir
    )


def logit_scale(model: LanguageModel) -> float:
    return model.config.mup_output_mult if getattr(model.config, "use_mup", False) else 1.0


def _weight(model: LanguageModel, *, detached: bool) -> Tensor | None:
    tied = model.share_embeddings_and_output_weights
    weight: Tensor | None = model.shared_embedding_or_output_weight() if tied else None
    return (
        (model.output_layer.weight if weight is None else weight).detach() if detached else weight
    )


def logits_of(model: LanguageModel, hidden: Tensor, *, detached: bool = False) -> Tensor:
    """[batch, sequence, this rank's words]."""
    weight = _weight(model, detached=detached)
    logits: Tensor = model.output_layer(hidden, weight=weight, runtime_gather_output=False)[0]
    return logits.transpose(0, 1) * logit_scale(model)


def in_place_of_logits(
    model: LanguageModel, hidden: Tensor, head: Head, *, detached: bool = False
) -> Tensor:
    """`head(whole sequence's hidden states, weight)`, called as the layer so its pre-hooks run."""
    layer = model.output_layer

    def forward(hidden: Tensor, weight: Tensor | None) -> Tensor:
        if layer.sequence_parallel:
            hidden = tensor_parallel.gather_from_sequence_parallel_region(
                hidden, tensor_parallel_output_grad=True, group=layer.tp_group
            )
        elif layer.tp_group.size() > 1:
            hidden = tensor_parallel.copy_to_tensor_model_parallel_region(hidden, layer.tp_group)
        return head(hidden, layer.weight if weight is None else weight)

    with temporarily(layer, forward=forward, _forward_hooks={}):
        result: Tensor = layer(hidden, weight=_weight(model, detached=detached))
    return result


def ending_in(
    model: Any,
    finish: Callable[[Tensor], Tensor] | None,
    predicted: Callable[[list[Tensor]], None],
) -> contextlib.AbstractContextManager[object]:
    """For one forward pass.

    Args:
        model: An unwrapped chunk.
        finish: Turns the decoder's output into the model's. `None` leaves that to Megatron.
        predicted: Gets the output of each prediction layer. Megatron would weigh their losses by
            microbatch and by rank, and cannot run them without labels.
    """
    depth = getattr(getattr(model, "config", None), "mtp_num_layers", None)
    if not isinstance(model, CLASSES) or not (finish or depth):
        return contextlib.nullcontext()
    _BEFORE_LOGITS.require()
    if is_hybrid(model):
        return _hybrid_ending_in(model, finish)
    stock, is_last = model._postprocess, model.post_process

    def postprocess(hidden_states: Tensor, **options: object) -> object:
        if options.get("mtp_in_postprocess"):
            with temporarily(model, post_process=False), packed_prediction_layers(model):
                hidden_states = stock(hidden_states, **options)
        if not is_last:
            return hidden_states
        if depth:
            hidden_states, *further = torch.chunk(hidden_states, 1 + depth)
            predicted(further)
        if finish:
            return finish(hidden_states)
        with temporarily(model.config, mtp_num_layers=None):
            return stock(hidden_states, **options | {"mtp_in_postprocess": False})

    return _BEFORE_LOGITS.apply((model, {"_postprocess": postprocess}))


def _hybrid_ending_in(
    model: LanguageModel, finish: Callable[[Tensor], Tensor] | None
) -> contextlib.AbstractContextManager[object]:
    """Its `forward` is one piece, which returns the decoder's output on all stages but the last."""
    if not (finish and model.post_process):
        return contextlib.nullcontext()
    stock = model.forward

    def forward(*args: object, **kwargs: object) -> Tensor:
        with temporarily(model, post_process=False):
            hidden = stock(*args, **kwargs)
        return finish(hidden)

    return _BEFORE_LOGITS.apply((model, {"forward": forward}))


@patch("glue", Scope.STEP, ".transformer.multi_token_prediction:torch")
def packed_prediction_layers(model: LanguageModel) -> list[Change]:
    """Turns off the recomputation of prediction layers, which fails on a packed row. Before 0.20 it
    also has them shift tokens on the CP group, and not on the world's."""
    on_cp = {
        name: functools.partial(getattr(dist, name), group=model.pg_collection.cp)
        for name in ("isend", "irecv")
        if MEGATRON < (0, 20)
    }
    whole = model.config.recompute_granularity == "full"
    return [
        with_distributed(multi_token_prediction, **on_cp),
        (model.config, {"recompute_granularity": None} if whole else {}),
    ]
