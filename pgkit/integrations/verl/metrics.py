"""Give verl's maxima and minima their values over the whole batch."""

import re
from collections.abc import Mapping
from numbers import Real
from typing import Any

from torch import Tensor
from verl.utils.metric import Metric

from pgkit.arguments import Json
from pgkit.training import Maximum, Minimum

# verl's trainer goes by the name. Its losses mark even such a metric as a mean over microbatches.
_NAMED = re.compile(r"(?:^|[_/])(max|min)$")


def extremes_in(metrics: Mapping[str, Any]) -> dict[str, Maximum | Minimum]:
    """Those of one microbatch's metrics, as `loss_fn` returns them."""
    found: dict[str, Maximum | Minimum] = {}
    for name, value in metrics.items():
        kind = named[1] if (named := _NAMED.search(name)) else None
        if isinstance(value, Metric) and value.values:
            kind = kind if value.aggregation.value == "mean" else value.aggregation.value
            value = float({"max": max, "min": min}.get(kind or "", sum)(value.values))
        is_scalar = isinstance(value, Real) or (isinstance(value, Tensor) and not value.dim())
        if is_scalar and kind in ("max", "min"):
            found[name] = Maximum(value) if kind == "max" else Minimum(value)
    return found


def with_results(metrics: Mapping[str, Any], results: Mapping[str, float]) -> Json:
    """Each microbatch reports the batch's extreme, so that verl gets it however it reduces them."""
    return {
        name: Metric(own.aggregation, results[name]) if isinstance(own, Metric) else results[name]
        for name, own in metrics.items()
        if name in results
    } | {name: own for name, own in metrics.items() if name not in results}
