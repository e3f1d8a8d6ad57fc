"""What `loss_fn` reports beside its loss, and how the reports of a global batch are combined."""

import math
from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

import attrs
import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from pgkit.collections import ProcessGroupCollection
from pgkit.errors import ConfigError
from pgkit.upstream.torch.copies import to_device

MAXIMUM, MINIMUM = "maximum", "minimum"
EMPTY = {MAXIMUM: -math.inf, MINIMUM: math.inf}


@attrs.frozen(eq=False)
class Maximum:
    """A metric that is the largest of `value` in the global batch, and not its mean.

    Attributes:
        value: One for each token, one for each sequence, or a scalar. Tokens that do not count are
            left out, as are sequences and microbatches with no other. If none counts, the metric
            is `-inf`.
    """

    value: Tensor | float


@attrs.frozen(eq=False)
class Minimum:
    """As `Maximum`, for the smallest. If no token counts, the metric is `inf`."""

    value: Tensor | float


class MetricKey(NamedTuple):
    """`kind` is `MAXIMUM`, `MINIMUM`, or what a mean has one number for."""

    name: str
    kind: str

    def rows(self, replicas: int) -> int:
        """In the all-reduce, which sums. So each replica's extreme has a row of its own."""
        return replicas if self.kind in EMPTY else 1


Report = tuple[MetricKey, float, float]  # a sum and its weight, or an extreme


@attrs.define
class Metrics:
    """They stay tensors until the step ends, so that the host does not wait for a GPU."""

    _totals: dict[MetricKey, tuple[Tensor, float]] = attrs.Factory(dict)

    def add(self, name: str, kind: str, total: Tensor, weight: float) -> None:
        key, total = MetricKey(name, kind), total.detach().double()
        if key in self._totals:
            before, weighed = self._totals[key]
            combine = {MAXIMUM: torch.maximum, MINIMUM: torch.minimum}.get(kind, torch.add)
            if before.is_cpu:  # a number that loss_fn gave
                before = to_device(before, total.device)
            total, weight = combine(before, to_device(total, before.device)), weight + weighed
        self._totals[key] = total, weight

    def tables(self, groups: ProcessGroupCollection) -> dict[MetricKey, Tensor]:
        """A row has a total, its weight, and a 1 that counts the ranks which have it."""
        tables = {}
        for key, (total, weight) in self._totals.items():
            parts = total[None], torch.tensor([weight, 1], dtype=total.dtype)
            row = torch.cat([to_device(part, groups.device) for part in parts])
            before, after = groups.dp.rank(), groups.dp.size() - 1 - groups.dp.rank()
            tables[key] = pad(row, (3 * before, 3 * after)) if key.kind in EMPTY else row
        return tables


def reports_in(tables: dict[MetricKey, Tensor]) -> list[Report]:
    rows = ((key, row) for key, table in tables.items() for row in table.view(-1, 3).tolist())
    return [(key, total, weight) for key, (total, weight, ranks) in rows if ranks]


def combined(reports: Iterable[Report]) -> dict[str, float]:
    by_key: dict[MetricKey, list[tuple[float, float]]] = defaultdict(list)
    for key, total, weight in reports:
        by_key[key].append((total, weight))
    found: dict[str, float] = {}
    for (name, kind), parts in by_key.items():
        if name in found:
            kinds = sorted(key.kind for key in by_key if key.name == name)
            if EMPTY.keys() & kinds:
                said = " and ".join(f"a {k}" if k in EMPTY else f"a mean per {k}" for k in kinds)
                raise ConfigError(f"The metric {name!r} is both {said}. Give each its own name.")
            said = " and ".join(kinds)
            raise ConfigError(f"The metric {name!r} is both per {said}. Give it one shape.")
        totals, weights = zip(*parts, strict=True)
        if kind in EMPTY:  # Python's own max and min may pass over a NaN
            found[name] = float(np.max(totals) if kind == MAXIMUM else np.min(totals))
        else:
            found[name] = sum(totals) / (sum(weights) or 1)
    return found
