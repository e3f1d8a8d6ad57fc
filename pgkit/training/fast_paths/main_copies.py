"""The distributed optimizer's copies to and from its own weights, a bucket at a time.

Megatron makes seven calls for each parameter, and an MoE model has thousands of parameters.
"""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import torch
from megatron.core.optimizer.distrib_optimizer import DistributedOptimizer
from torch import Tensor

from pgkit.upstream.bindings import Change
from pgkit.upstream.patches import Scope, patch, under

_GRADIENTS, _WEIGHTS = "_copy_model_grads_to_main_grads", "_copy_main_params_to_model_params"
_STOCK: dict[str, Any] = {
    name: getattr(DistributedOptimizer, name, None) for name in (_GRADIENTS, _WEIGHTS)
}
_OPTIMIZER = ".optimizer:DistributedOptimizer."
_OTHER_BUFFERS = ("use_megatron_fsdp", "fp8_param_gather", "fp4_param_gather")


def _pairs(optimizer: DistributedOptimizer) -> list[tuple[Any, Tensor]] | None:
    """Each parameter and the optimizer's part of it, if all are plain tensors in DDP's buckets."""
    if (
        optimizer.is_stub_optimizer
        or optimizer.config.use_precision_aware_optimizer
        or any(getattr(optimizer.ddp_config, name, False) for name in _OTHER_BUFFERS)
        or getattr(optimizer, "_cudagraphed_grad_copy", None)
    ):
        return None
    ours = optimizer.shard_fp32_from_float16_groups + optimizer.shard_fp32_groups
    groups = zip(optimizer.model_float16_groups + optimizer.model_fp32_groups, ours, strict=True)
    pairs = [pair for group in groups for pair in zip(*group, strict=True)]
    return pairs if all(type(parameter) is torch.nn.Parameter for parameter, _ in pairs) else None


def _in_buckets(
    optimizer: DistributedOptimizer, pairs: list[tuple[object, Tensor]], kind: str
) -> Iterator[tuple[Any, Tensor, Tensor]]:
    """Each pair, with the same part of its bucket's `param_data` or `grad_data`."""
    by_bucket = defaultdict(list)
    for parameter, main in pairs:
        buffer, _, bucket = optimizer.model_param_gbuf_map[parameter]
        start = optimizer._get_model_param_range_map(parameter)["gbuf_world_in_bucket"].start
        by_bucket[buffer, bucket].append((start, parameter, main))
    for (buffer, bucket), entries in by_bucket.items():
        entries.sort(key=lambda entry: entry[0])
        flat, sizes, end = getattr(optimizer.buffers[buffer].buckets[bucket], kind), [], 0
        for start, _, main in entries:
            sizes += [start - end, main.numel()]
            end = start + main.numel()
        parts = flat.data[:end].split_with_sizes(sizes)[1::2]
        yield from ((*entry[1:], part) for entry, part in zip(entries, parts, strict=True))


def _gradients(self: DistributedOptimizer) -> None:
    pairs = _pairs(self)
    found = list(_in_buckets(self, pairs, "grad_data")) if pairs else []
    # Newer Megatron can sum some gradients outside the buckets.
    if not found or not all(
        0 <= part.data_ptr() - parameter.main_grad.data_ptr() < parameter.main_grad.nbytes
        for parameter, _, part in found
    ):
        return _STOCK[_GRADIENTS](self)  # type: ignore[no-any-return]
    for _, main, part in found:
        main.grad = part.float()
    return None


def _weights(self: DistributedOptimizer) -> None:
    if not (pairs := _pairs(self)):
        return _STOCK[_WEIGHTS](self)  # type: ignore[no-any-return]
    found = _in_buckets(self, pairs, "param_data")
    # An fp32 model's weights are the optimizer's own.
    if copies := [(part, main) for _, main, part in found if part.data_ptr() != main.data_ptr()]:
        parts, mains = zip(*copies, strict=True)
        torch._foreach_copy_(parts, mains)
    return None


@patch(
    "speed",
    Scope.STEP,
    *under(_OPTIMIZER, *_STOCK),
    uses=(f"{_OPTIMIZER}_get_model_param_range_map", "torch:_foreach_copy_"),
)
def copies_by_bucket() -> list[Change]:
    """Copies to and from the distributed optimizer's own weights a bucket at a time, unless the
    user has replaced these methods."""
    own = {_GRADIENTS: _gradients, _WEIGHTS: _weights}
    untouched = [name for name in own if getattr(DistributedOptimizer, name) is _STOCK[name]]
    return [(DistributedOptimizer, {name: own[name] for name in untouched})]
