"""Where `pgkit check` sees a program's modules and optimizers at work."""

import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any, Protocol

import torch
import torch.distributed as dist
from megatron.core.optimizer import MegatronOptimizer

from pgkit.upstream.bindings import Change
from pgkit.upstream.megatron.layer_wise import layer_wise_parts
from pgkit.upstream.megatron.wrappers import inner_optimizers
from pgkit.upstream.patches import Scope, find, patch, under

_OPTIMIZERS = under(
    ".optimizer.optimizer:", "MixedPrecisionOptimizer", "FP32Optimizer", "ChainedOptimizer"
)
_CROSS_ENTROPY = ".tensor_parallel.cross_entropy:_VocabParallelCrossEntropy"


class Listener(Protocol):
    def call(self, module: torch.nn.Module, run: Any, args: Any, kwargs: Any) -> object:
        """In place of `run(module, *args, **kwargs)`."""

    def step(self, optimizer: MegatronOptimizer, run: Callable[[], Any]) -> object:
        """In place of `run()`, which is the optimizer's step."""

    def note(self, trait: str) -> None:
        """The program uses a feature that leaves no trace in a config."""


@patch(
    "glue",
    Scope.CALL,
    "torch.nn:Module.__call__",
    *(f"{optimizer}.step" for optimizer in _OPTIMIZERS),
    f"{_CROSS_ENTROPY}.forward",
)
def tapped(listener: Listener) -> list[Change]:
    """Shows `pgkit check` each module's call, each optimizer's step and any label smoothing. A
    hook on all modules would not see keywords, and Megatron's optimizers have none."""
    call_module, entropy = torch.nn.Module.__call__, find(_CROSS_ENTROPY)
    score = entropy.forward

    def call(self: torch.nn.Module, /, *args: object, **kwargs: object) -> object:
        return listener.call(self, call_module, args, kwargs)

    def stepping(stock: Any) -> object:
        @functools.wraps(stock)
        def step(self: MegatronOptimizer, *args: object, **kwargs: object) -> object:
            return listener.step(self, lambda: stock(self, *args, **kwargs))

        return step

    def forward(context: object, logits: object, target: object, *rest: object) -> object:
        if rest and rest[0]:
            listener.note("label_smoothing")
        return score(context, logits, target, *rest)

    return [
        (torch.nn.Module, {"__call__": call}),
        (entropy, {"forward": staticmethod(forward)}),
        *((kind, {"step": stepping(kind.step)}) for kind in map(find, _OPTIMIZERS)),
    ]


def in_the_norm(optimizer: MegatronOptimizer) -> Iterator[tuple[int, bool, tuple[int, ...]]]:
    """After a step: each stepped tensor's `id`, whether the norm counted it here, and the ranks
    over which that norm was summed. The layer-wise optimizer sums in its own way, and is left out.
    """
    for inner in [] if layer_wise_parts(optimizer) else inner_optimizers(optimizer):
        listed = getattr(inner, "get_grads_for_grad_norm", None)  # its name from 0.19
        gradients = (listed or inner.get_main_grads_for_grad_norm)()
        counted = set(map(id, gradients))
        group = inner.get_grad_stats_parallel_group() or dist.group.WORLD
        ranks = tuple(dist.get_process_group_ranks(group))
        for stepped in inner.get_parameters():
            if stepped.grad is not None:
                yield id(stepped), id(stepped.grad) in counted, ranks


def first_tensor(output: object) -> torch.Tensor | None:
    if dataclasses.is_dataclass(output) and not isinstance(output, dict):
        output = [getattr(output, field.name, None) for field in dataclasses.fields(output)]
    leaves = torch.utils._pytree.tree_leaves(output)
    return next((leaf for leaf in leaves if isinstance(leaf, torch.Tensor)), None)


def tensors_in(arguments: dict[str, object]) -> dict[str, torch.Tensor]:
    """By name, with the keys of any dict or list on the way."""
    leaves, _ = torch.utils._pytree.tree_flatten_with_path(arguments)
    return {
        ".".join(str(getattr(step, "key", getattr(step, "idx", step))) for step in path): leaf
        for path, leaf in leaves
        if isinstance(leaf, torch.Tensor)
    }
