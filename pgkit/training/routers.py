"""Keep the statistics of MoE routers exact, and the same under every layout.

tests/training/test_router_statistics.py fails when upstream no longer needs one of these.
"""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from megatron.core.distributed.finalize_model_grads import reset_model_temporary_tensors
from megatron.core.transformer.module import MegatronModule
from megatron.core.transformer.moe import router as router_module
from megatron.core.transformer.moe.moe_utils import MoEAuxLossAutoScaler
from megatron.core.transformer.moe.router import Router, TopKRouter
from megatron.core.transformer.transformer_layer import TransformerLayer
from torch import Tensor

from pgkit.kernels.zigzag import packed_positions
from pgkit.models.layers.attention import packed_bounds
from pgkit.upstream.megatron.corrections import z_loss_weighed_by_caller
from pgkit.upstream.megatron.language_models import is_hybrid
from pgkit.upstream.patches import Patch, Scope, under

_WEIGHING = Patch(
    "router_losses_by_tokens",
    "glue",
    Scope.STEP,
    "Weighs the routers' auxiliary losses and z-loss by tokens, so that no layout changes them.",
    (".transformer.moe.router:z_loss_func",),
    adds=(".transformer.moe.router:Router._pgkit_z_loss_is_weighed",),
)
_BALANCE = Patch(
    "balance_of_each_sequence",
    "glue",
    Scope.STEP,
    "Takes `seq_aux_loss` over each sequence of a packed row, which Megatron takes for one.",
    (".transformer.moe.router:TopKRouter._apply_seq_aux_loss",),
)
_IDLING = Patch(
    "idle_passes_count_nothing",
    "glue",
    Scope.STEP,
    "Keeps the pass of a replica that has run out of microbatches out of `global_aux_loss`.",
    (".transformer.moe.router:TopKRouter._apply_global_aux_loss",),
)
_COPIES = Patch(
    "routers_count_copies",
    "glue",
    Scope.STEP,
    "Counts a token of a shared prefix once for each sample that has it.",
    under(
        ".transformer.moe.router:",
        "compute_routing_scores_for_aux_loss",
        "TopKRouter._apply_expert_bias",
    ),
)


class RoutedCopies(NamedTuple):
    """The samples' tokens that this rank's routers stand for, where prefixes are shared.

    Attributes:
        slots: Each token's row among those that a router sees.
        sequence: Each token's sample, of the microbatch's `sequences`.
        counts: [rows, 1]: how many tokens each row stands for.
    """

    slots: Tensor
    sequence: Tensor
    sequences: int
    counts: Tensor


class Routers:
    """The routers of this rank's chunks, as a step or a cast needs them."""

    def __init__(self, chunks: list[MegatronModule]) -> None:
        self._chunks = chunks
        self._routers = [m for chunk in chunks for m in chunk.modules() if isinstance(m, Router)]
        self._counting = [r for r in self._routers if getattr(r, "enable_expert_bias", False)]
        self._z_loss_weight, self._idles, self._all_idle = 1.0, False, False
        self.copies: RoutedCopies | None = None

    def __bool__(self) -> bool:
        return bool(self._routers)

    def keep_in_float32(self) -> None:
        """For a model that the user has cast: bf16 cannot count past 256."""
        for router in self._routers:
            for buffer in router.buffers(recurse=False):
                if buffer.dtype in (torch.float16, torch.bfloat16):
                    buffer.data = buffer.data.float()

    @contextlib.contextmanager
    def spared_by_casts(self) -> Iterator[None]:
        """Give the routers' buffers back their values and dtypes at the end of the block."""
        held = [(r, dict(r.named_buffers(recurse=False))) for r in self._routers]
        yield
        for router, buffers in held:
            for name, buffer in buffers.items():
                setattr(router, name, buffer)

    def reset_counts(self) -> None:
        """Megatron resets them only as a step ends, so a forward pass between steps would count."""
        if self._routers:
            reset_model_temporary_tensors(self._chunks[0].config, self._chunks)

    @contextlib.contextmanager
    def bindings(self, *, shares: bool = False) -> Iterator[None]:
        """The caller weighs auxiliary losses itself, and calls `begin_pass` within these."""
        if not self._routers:
            yield
            return
        _WEIGHING.require()
        stock = router_module.z_loss_func

        def z_loss_func(logits: Tensor, *args: object, **kwargs: object) -> object:
            if self.copies:
                logits = logits.index_select(0, self.copies.slots)
                kwargs["padding_mask"] = torch.zeros_like(self.copies.slots, dtype=torch.bool)
            return stock(logits, *args, **kwargs) * self._z_loss_weight

        weighing = _WEIGHING.apply(
            (router_module, {"z_loss_func": z_loss_func}),
            *map(z_loss_weighed_by_caller, self._routers),
            *((router, {"calculate_per_token_loss": False}) for router in self._routers),
            *((router, {"enable_expert_bias": True}) for router in self._counting),
        )
        with weighing, contextlib.ExitStack() as balancing:
            for router in filter(_balances_globally, self._routers):
                _IDLING.require()
                own = functools.partial(self._global_loss, router._apply_global_aux_loss)
                balancing.enter_context(_IDLING.apply((router, {"_apply_global_aux_loss": own})))
            if shares:
                balancing.enter_context(self._counting_copies())
            for chunk in self._chunks if any(map(_balances_sequences, self._routers)) else ():
                for layer in chunk.modules():
                    router = getattr(getattr(layer, "mlp", None), "router", None)
                    if isinstance(layer, TransformerLayer) and _balances_sequences(router):
                        balancing.enter_context(_PackedBalance(router, self).on(layer))
            yield

    def _global_loss(self, stock: Any, probs: Tensor, *routing: Tensor, **options: bool) -> object:
        if self._all_idle:
            return probs
        if self._idles:  # the other replicas wait for this one's counts
            return stock(probs, *map(torch.zeros_like, routing), with_padding_mask=True)
        return stock(probs, *routing, **options)

    def _counting_copies(self) -> contextlib.AbstractContextManager[object]:
        _COPIES.require()
        stock = router_module.compute_routing_scores_for_aux_loss

        def scores(*args: object, **kwargs: object) -> tuple[Tensor, ...]:
            counts = self.copies and self.copies.counts
            return tuple(x if counts is None else x * counts for x in stock(*args, **kwargs))

        def count(own: Any, chosen: Tensor, padding_mask: Tensor | None = None) -> None:
            if self.copies:
                chosen, padding_mask = chosen.index_select(0, self.copies.slots), None
            own(chosen, padding_mask=padding_mask)

        return _COPIES.apply(
            (router_module, {"compute_routing_scores_for_aux_loss": scores}),
            *(
                (each, {"_apply_expert_bias": functools.partial(count, each._apply_expert_bias)})
                for each in self._counting
            ),
        )

    def begin_pass(
        self,
        loss_scale: Tensor,
        own_tokens: int,
        mean_tokens: float,
        copies: RoutedCopies | None,
        *,
        all_idle: bool,
    ) -> None:
        """Call before a forward pass, and before a backward pass, which may recompute it.

        Megatron averages the z-loss over each rank's tokens and then over the TP and CP ranks,
        though padding leaves them different numbers. And a microbatch of padding alone cannot be
        given its mask, as the auxiliary losses would divide by zero, so it would be counted.

        Args:
            loss_scale: What the gradients of the auxiliary losses are multiplied by.
            own_tokens: The microbatch's tokens that this rank routes, without padding.
            mean_tokens: The mean of that over the TP and CP ranks.
            copies: If the microbatch shares tokens. Each copy is among `own_tokens`.
            all_idle: Whether no replica has a microbatch for this pass.
        """
        self.copies, self._idles, self._all_idle = copies, mean_tokens == 0, all_idle
        MoEAuxLossAutoScaler.set_loss_scale(loss_scale)
        self._z_loss_weight = own_tokens / mean_tokens if mean_tokens else 0.0
        for router in self._counting:
            router.enable_expert_bias = mean_tokens > 0


def _balances_globally(router: object) -> bool:
    return isinstance(router, TopKRouter) and router.get_aux_loss_coeff("global_aux_loss") != 0


def _balances_sequences(router: object) -> bool:
    return isinstance(router, TopKRouter) and router.get_aux_loss_coeff("seq_aux_loss") != 0


class _PackedBalance:
    """One router's `seq_aux_loss` over each sequence of a packed row, which Megatron takes for one.

    A sequence counts by its tokens, as it would in a microbatch of its own.
    """

    def __init__(self, router: TopKRouter, routers: Routers) -> None:
        _BALANCE.require()
        self._router, self._routers, self._stock = router, routers, router._apply_seq_aux_loss
        self._bounds: Tensor | None = None

    @contextlib.contextmanager
    def on(self, layer: TransformerLayer) -> Iterator[None]:
        with (
            layer.register_forward_pre_hook(self._note_bounds, with_kwargs=True),
            layer.register_forward_hook(self._keep_bounds_for_backward),
            _BALANCE.apply((self._router, {"_apply_seq_aux_loss": self._apply})),
        ):
            yield

    def _note_bounds(self, _layer: object, _args: object, kwargs: dict[str, Any]) -> None:
        packed = kwargs.get("packed_seq_params")
        self._bounds = None if packed is None else packed_bounds(packed)

    def _keep_bounds_for_backward(self, _layer: object, _args: object, outputs: Any) -> None:
        """The experts alone may be recomputed, after other microbatches have passed."""
        if torch.is_grad_enabled() and outputs[0].requires_grad:
            outputs[0].register_hook(functools.partial(self._restore_bounds, self._bounds))

    def _restore_bounds(self, bounds: Tensor | None, _grad: Tensor) -> None:
        self._bounds = bounds

    def _apply(
        self, probs: Tensor, scores: Tensor, chosen: Tensor, *args: object, **kwargs: object
    ) -> object:
        if copies := self._routers.copies:
            of_copies = chosen.index_select(0, copies.slots) > 0
            each = self._weights(copies.sequence, copies.sequences, of_copies)
            summed = each.new_zeros(scores.shape).index_add_(0, copies.slots, each)
            scores = scores * (summed / copies.counts.clamp(min=1))  # they have the counts already
        elif self._bounds is not None and len(self._bounds) > 2:
            router, tp = self._router, self._router.tp_group
            parts = tp.size() if router.config.sequence_parallel else 1
            sequence, _ = packed_positions(self._bounds, len(chosen) * parts, router.cp_group)
            sequence = sequence.chunk(parts)[tp.rank() % parts]
            scores = scores * self._weights(sequence, len(self._bounds) - 1, chosen)
        return self._stock(probs, scores, chosen, *args, **kwargs)

    def _weights(self, sequence: Tensor, sequences: int, chosen: Tensor) -> Tensor:
        """Megatron multiplies each score by the expert's share of the row's tokens. These
        [tokens, experts] turn that into its share of the tokens of the score's own sequence."""
        counts = chosen.new_zeros(sequences, chosen.size(1), dtype=torch.float32)
        counts.index_add_(0, sequence, chosen.float())  # padding has chosen nothing
        if (group := self._router.tp_cp_group).size() > 1:
            dist.all_reduce(counts, group=group)
        in_sequence = counts / counts.sum(1, keepdim=True).clamp(min=1)
        return (in_sequence * counts.sum() / counts.sum(0).clamp(min=1))[sequence]


def giving_routers(chunk: MegatronModule, padding_mask: Tensor) -> contextlib.ExitStack:
    """Hand the mask straight to the decoder and its layers.

    `GPTModel` splits it on the first stage only, and block recompute forgets it for the layers that
    it does not recompute.
    """

    def add_mask(module: object, args: object, kwargs: dict[str, object]) -> object:
        return args, kwargs | {"padding_mask": padding_mask}

    hooks = contextlib.ExitStack()
    predicting = chunk.mtp.modules() if getattr(chunk, "mtp_process", False) else ()
    further = [module for module in predicting if isinstance(module, TransformerLayer)]
    layers = chunk.decoder.layers
    if is_hybrid(chunk):  # a Mamba layer takes no mask
        layers = [layer for layer in layers if isinstance(layer, TransformerLayer)]
    for module in (chunk.decoder, *layers, *further):
        hooks.enter_context(module.register_forward_pre_hook(add_mask, with_kwargs=True))
    return hooks
