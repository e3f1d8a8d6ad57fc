"""Sum a batch's loss, metrics and failures over all members, in one all-reduce."""

import functools
import weakref

import attrs
import torch
import torch.distributed as dist
from torch import Tensor

from pgkit.collections import ProcessGroupCollection
from pgkit.collections.backends import backend_of, is_fake
from pgkit.collections.collection import members_of
from pgkit.collections.collective import Collective, gather
from pgkit.collections.members import Members
from pgkit.errors import ConfigError, absence_error
from pgkit.training.metrics import MetricKey, combined, reports_in
from pgkit.training.schedule import Outcome
from pgkit.upstream.torch.copies import Copies, to_device

# The metrics that some member has reported before. All keep the same list, so these have a place in
# the all-reduce. Any other is gathered with its name.
_known_metrics = weakref.WeakKeyDictionary[Members, list[MetricKey]]()
_MOST_KNOWN = 256


@attrs.frozen
class BatchResult:
    """What `forward_backward` gives on every rank. The fields are those of `StepResult`."""

    loss: float
    tokens: float
    metrics: dict[str, float] = attrs.field(hash=False)


class Totals:
    """All members make it, and all ask for its `result`. Until then the host does not wait.

    Args:
        call: It completes "Rank 3 failed to ...".
        groups: The model's collection.
        loss: This rank's part.
        tokens: Those that count, on all ranks.
        met: What this rank's passes met.
        metrics: This rank's, from `Metrics.tables`.
    """

    def __init__(
        self,
        call: str,
        groups: ProcessGroupCollection,
        loss: Tensor,
        tokens: float,
        met: Outcome,
        metrics: dict[MetricKey, Tensor],
    ) -> None:
        self._call, self._members = call, members_of(groups)
        self._tokens, self._failure = tokens, met.failure
        self._group, self._copies = self._members.group(), Copies()
        self._known = _known_metrics.get(self._members, [])
        self._new = {k: self._copies.to_host(v) for k, v in metrics.items() if k not in self._known}
        counts = [1, met.failure is not None, met.attached, met.detached, len(self._new)]
        counted = to_device(torch.tensor(counts, dtype=loss.dtype), loss.device)
        self._sizes = [3 * key.rows(groups.dp.size()) for key in self._known]
        absent = loss.new_zeros(max(self._sizes, default=0))
        known = (
            metrics.get(key, absent[:size])
            for key, size in zip(self._known, self._sizes, strict=True)
        )
        table = torch.cat([loss[None], counted, *known])
        if self._group.size() > 1:
            dist.all_reduce(table, group=self._group)
        self._table = self._copies.to_host(table)

    def all_came(self) -> bool:
        """If not, no member's weights have moved. An aborted NCCL collective raises nothing."""
        self._copies.wait()
        return bool(self._table[1] == self._group.size()) or is_fake(backend_of(self._group))

    def are_sound(self) -> bool:
        """Whether `result` will return."""
        return isinstance(self._verdict, BatchResult)

    def result(self) -> BatchResult:
        """Raises on every member if `loss_fn` failed on any."""
        if isinstance(self._verdict, Exception):
            raise self._verdict
        return self._verdict

    @functools.cached_property
    def _verdict(self) -> BatchResult | Exception:
        try:
            return self._read()
        except Exception as error:
            return error

    def _read(self) -> BatchResult:
        if not self.all_came():
            raise absence_error(f"Not all ranks came to the end of the batch, to {self._call}.")
        loss, _, failed, attached, detached, new = self._table[:6].tolist()
        if failed:
            with Collective(self._members).checking(self._call):
                if self._failure:
                    raise self._failure
        if detached and not attached:
            raise ConfigError(
                "No microbatch's loss depends on a trainable parameter, so only weight decay and "
                "momentum would move the weights. Look in loss_fn and output_fn for .detach(), "
                ".item() or torch.no_grad(). To count no token, pass a loss_mask of zeros."
            )
        tables = self._table[6:].split(self._sizes)
        reports = reports_in(dict(zip(self._known, tables, strict=True)))
        if new:
            own = reports_in(self._new)
            for part in gather(own, self._group).values() if self._group.size() > 1 else [own]:
                reports += part
            keys = dict.fromkeys([*self._known, *(key for key, _, _ in reports)])
            _known_metrics[self._members] = list(keys)[-_MOST_KNOWN:]
        return BatchResult(loss, self._tokens, combined(reports))
