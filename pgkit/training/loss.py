"""Reduce what `loss_fn` returns, its loss and its metrics, over a global batch."""

from collections.abc import Mapping
from numbers import Real

import torch
from torch import Tensor

from pgkit.errors import ConfigError
from pgkit.training.metrics import EMPTY, MAXIMUM, MINIMUM, Maximum, Metrics, Minimum
from pgkit.training.microbatch import Microbatch, drop_non_finite_grads
from pgkit.training.options import Reduction, StepOptions
from pgkit.training.values import TokenValues
from pgkit.upstream.torch.copies import to_device


def loss_sum(
    microbatch: Microbatch, values: Tensor, options: StepOptions, metrics: Metrics
) -> Tensor:
    """The microbatch's part of the sum that `Batch.divisor` turns into the loss."""
    loss: object
    if options.loss_fn is None:
        loss = -(values[..., 0] if options.entropy else values)
    else:
        on_device = {
            key: to_device(value, values.device) if isinstance(value, Tensor) else value
            for key, value in microbatch.given.items()
        }
        drop_non_finite_grads(values, microbatch.weights == 0)
        given = TokenValues(values[..., 0], values[..., 1]) if options.entropy else values
        loss = options.loss_fn(given, on_device)
    if isinstance(loss, tuple) and len(loss) == 2 and isinstance(loss[1], Mapping):
        loss, reported = loss
        for name, value in reported.items():
            _note(metrics, name, value, microbatch)
    elif options.entropy and options.loss_fn is None:
        _note(metrics, "entropy", values[..., 1], microbatch)
    kind = _kind(loss, microbatch)
    if kind is None or not isinstance(loss, Tensor):
        raise ConfigError(
            f"The loss is {_described(loss)}. Have loss_fn return {_shapes('loss', microbatch)}: "
            "the microbatch's mean. Metrics go beside it, as (loss, dict)."
        )
    return _total(loss, kind, _weights(kind, options.reduction, microbatch), microbatch)


def _note(metrics: Metrics, name: object, value: object, microbatch: Microbatch) -> None:
    extreme = None
    if isinstance(value, Maximum | Minimum):
        extreme, value = MAXIMUM if isinstance(value, Maximum) else MINIMUM, value.value
    tensor = torch.tensor(float(value), dtype=torch.float64) if isinstance(value, Real) else value
    kind = _kind(tensor, microbatch)
    if kind is None or not isinstance(name, str) or not isinstance(tensor, Tensor):
        raise ConfigError(
            f"The metric {name!r} is {_described(value)}. Under a str, give "
            f"{_shapes('value', microbatch)} or number."
        )
    if extreme:
        return metrics.add(name, extreme, _extreme(tensor, kind, extreme, microbatch), 0.0)
    if kind == "microbatch":
        return metrics.add(name, kind, tensor, 1.0)
    weights = _weights(kind, "sum", microbatch)
    total = _total(tensor.detach().float(), kind, weights, microbatch)
    return metrics.add(name, kind, total, float(weights.sum(dtype=torch.float64)))


def _extreme(values: Tensor, kind: str, which: str, microbatch: Microbatch) -> Tensor:
    if kind == "sequence":
        values = values[to_device(microbatch.sequence, values.device)]
    counts = to_device(microbatch.weights > 0, values.device)
    counted = torch.where(counts, values.detach().double(), EMPTY[which])
    return counted.max() if which == MAXIMUM else counted.min()


def _kind(value: object, microbatch: Microbatch) -> str | None:
    """What it has one number for."""
    if not isinstance(value, Tensor):
        return None
    kinds = {
        microbatch.weights.shape: "token",
        (microbatch.sequences,): "sequence",
        (): "microbatch",
    }
    return kinds.get(value.shape)


def _weights(kind: str, reduction: Reduction, microbatch: Microbatch) -> Tensor:
    weights = microbatch.weights
    if reduction == "sum" and kind == "microbatch":
        return weights.any().float()
    by_sequence = reduction == "sequence_mean" or (reduction, kind) == ("sum", "sequence")
    return microbatch.by_sequence(weights) if by_sequence else weights


def _total(values: Tensor, kind: str, weights: Tensor, microbatch: Microbatch) -> Tensor:
    if kind == "sequence":
        values = values[to_device(microbatch.sequence, values.device)]
    weights = to_device(weights, values.device)
    # A value, like its gradient, may well be NaN on a token that does not count.
    return (torch.where(weights > 0, values, 0) * weights).sum()


def _described(value: object) -> str:
    return str(list(value.shape)) if isinstance(value, Tensor) else type(value).__name__


def _shapes(what: str, microbatch: Microbatch) -> str:
    tokens, sequences = list(microbatch.weights.shape), [microbatch.sequences]
    return f"a {what} per token, {tokens}, one per sequence, {sequences}, or a scalar tensor"
