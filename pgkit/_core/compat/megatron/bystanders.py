"""Modules that ride along with a model, as a witness does, and are no part of what it computes."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from megatron.core.dist_checkpointing.mapping import ShardedTensor
from megatron.core.optimizer import DistributedOptimizer

from pgkit._core.compat.megatron.wrappers import inner_optimizers, unwrap

KEY_PREFIX = "witness."


class Bystander(torch.nn.Module):
    """A child of a chunk. Its state belongs in a checkpoint, but not among the model's weights."""

    def watch(self, optimizer: Any) -> None:
        """Called with each optimizer that trains the chunk, maybe more than once."""


def bystanders_of(chunks: Sequence[torch.nn.Module]) -> Iterator[Bystander]:
    for chunk in chunks:
        yield from (child for child in unwrap(chunk).children() if isinstance(child, Bystander))


def declare(name: str, tensor: torch.Tensor, replica: tuple[int, int, int]) -> Any:
    """A bystander's entry in a sharded state dict. `replica` is (stage, TP rank, DP-CP rank)."""
    return ShardedTensor.from_rank_offsets(KEY_PREFIX + name, tensor, replica_id=replica)


def is_bystander_key(key: str) -> bool:
    return key.startswith(KEY_PREFIX)


def keep_out_of_grad_norm(parameter: torch.nn.Parameter) -> None:
    """Megatron's norm and count of zeros skip a `shared` parameter, and its master copies too."""
    vars(parameter)["shared"] = True


def reduced_part(optimizer: Any, parameter: torch.nn.Parameter) -> slice:
    """The part of a flat `main_grad` that this rank's optimizer applies.

    Under the distributed optimizer the rest was never summed over replicas. Megatron tells which
    part it is only through a private method.
    """
    for inner in inner_optimizers(optimizer):
        if not isinstance(inner, DistributedOptimizer):
            return slice(0, parameter.numel())
        if parameter in inner.model_param_gbuf_map:
            part = inner._get_model_param_range_map(parameter)["param"]
            return slice(part.start, part.end)
    return slice(0, 0)


def around_update(
    optimizer: Any, before_grads: Callable[[], None], after_update: Callable[[], None]
) -> None:
    """Call `before_grads` as a step begins, and `after_update` if it changes this rank's weights.

    Megatron's optimizers have no hooks. Every `step` starts with `prepare_grads`, which some
    training loops call once more beforehand, and only a step that is not skipped reaches torch's.
    """
    stock = optimizer.prepare_grads

    def prepare_grads() -> Any:
        before_grads()
        return stock()

    optimizer.prepare_grads = prepare_grads
    inner_optimizers(optimizer)[-1].optimizer.register_step_post_hook(lambda *_: after_update())


def setting_that_skips_hooks(config: Any) -> str | None:
    """A setting under which a chunk is trained without a call of its `forward`."""
    if config.overlap_moe_expert_parallel_comm:
        return "overlap_moe_expert_parallel_comm=True"  # runs build_schedule_plan's pieces
    if config.cuda_graph_impl != "none" and "full_iteration" in (
        f"{config.cuda_graph_impl} {config.cuda_graph_scope}"
    ):
        return "a full_iteration CUDA graph"
    return None
