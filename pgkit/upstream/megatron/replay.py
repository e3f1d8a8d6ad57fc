"""Record or force the experts that routers choose.

Megatron's own `RouterReplay` is one list for the process, which a recomputed pass reads in an order
that interleaved stages do not keep. This goes in the same slot of each router, for one call.
"""

from collections.abc import Callable, Iterator
from typing import Any

import attrs
from megatron.core.transformer.moe.router import TopKRouter
from torch import Tensor

from pgkit.errors import ConfigError
from pgkit.protocols import Chunk, Config
from pgkit.upstream.bindings import Bindings, Change
from pgkit.upstream.patches import Scope, patch

FREE = -1


def moe_layers(config: Config) -> list[int]:
    """The numbers, from 0, of the whole model's layers that have experts."""
    every = config.moe_layer_freq
    numbers = range(config.num_layers)
    return [n for n in numbers if (n % every == 0 if isinstance(every, int) else every[n])]


def _routers(chunk: Chunk) -> Iterator[TopKRouter]:
    return (module for module in chunk.decoder.modules() if isinstance(module, TopKRouter))


def require_replayable(chunk: Chunk, name: str) -> None:
    config = chunk.config
    if not getattr(config, "num_moe_experts", None):
        raise ConfigError(f"{name} needs a model with experts, and this has none. Leave it out.")
    balancing = config.moe_router_load_balancing_type
    if "sinkhorn" in balancing or "quantile_balancing" in balancing:
        raise ConfigError(
            f"{name} needs top-k routing, and moe_router_load_balancing_type={balancing!r} routes "
            "otherwise. Leave one of them out."
        )
    if hashed := getattr(config, "moe_num_hash_layers", 0):
        raise ConfigError(f"{name} cannot be used with moe_num_hash_layers={hashed}. Leave it out.")
    if odd := {router.layer_number - 1 for router in _routers(chunk)} - set(moe_layers(config)):
        raise ConfigError(
            f"Layer {min(odd)} has experts, and moe_layer_freq={config.moe_layer_freq!r} says "
            f"not, so {name} cannot number the layers. Make them agree."
        )


@attrs.define(eq=False)
class _Choice:
    """One router's. `forced` and `taken` are [sequence * batch, top k]."""

    column: int
    forced: Tensor | None = None
    taken: Tensor | None = None

    def get_replay_topk(
        self, scores: Tensor, topk: int, groups: object, group_topk: object, own: Callable[..., Any]
    ) -> tuple[Tensor, Tensor]:
        best, experts = own(scores.detach(), topk, groups, group_topk)
        experts = experts.gather(1, best.argsort(dim=1, descending=True, stable=True))
        if self.forced is not None:
            experts = experts.where(self.forced == FREE, self.forced)
        self.taken = experts
        return scores.gather(1, experts), experts


@patch("glue", Scope.STEP, uses=(".transformer.moe.router_replay:RouterReplay.get_replay_topk",))
def replayed_routes(choices: dict[TopKRouter, _Choice]) -> list[Change]:
    """Records or forces the routers' choices, through each one's `router_replay`."""
    return [
        *((router, {"router_replay": choice}) for router, choice in choices.items()),
        *((router.config, {"moe_router_fusion": False}) for router in choices),
    ]


class Replay:
    """The routers of this rank's decoders. Routes are [rows, their slots, layers, top k]."""

    def __init__(self, chunks: list[Chunk]) -> None:
        layers = moe_layers(chunks[0].config)
        routers = (router for chunk in chunks for router in _routers(chunk))
        self._choices = {r: _Choice(layers.index(r.layer_number - 1)) for r in routers}

    def bindings(self) -> Bindings:
        return replayed_routes(self._choices)

    def force(self, routes: Tensor | None) -> None:
        """Call before a forward pass, and before a backward pass, which may recompute it."""
        flat = None if routes is None else routes.transpose(0, 1).flatten(0, 1)
        for choice in self._choices.values():
            choice.forced, choice.taken = None if flat is None else flat[:, choice.column], None

    def note_taken(self, routes: Tensor) -> None:
        """Write into `routes` what the routers that have run since `force` chose."""
        for choice in self._choices.values():
            if choice.taken is not None:
                taken = choice.taken.view(routes.size(1), routes.size(0), -1)
                routes[:, :, choice.column] = taken.transpose(0, 1)
