"""What a user holds: hand out ids, and audit them."""

from collections.abc import Iterable

import torch
from megatron.core.optimizer import MegatronOptimizer
from torch import Tensor

from pgkit.arguments import as_count
from pgkit.collections.collective import Collective
from pgkit.errors import ConfigError
from pgkit.protocols import Optimizer
from pgkit.witness.audit import Audit, run_audit
from pgkit.witness.ids import expected_mask
from pgkit.witness.recorder import Recorder


class Witness:
    """Knows which ids' gradients the optimizer has applied. `install_witness` makes it.

    Its state is part of the model: a checkpoint holds it, and any layout can load that.
    """

    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder

    def __repr__(self) -> str:
        return f"Witness(capacity={self.capacity}, allocated={self.allocated})"

    @property
    def capacity(self) -> int:
        """How many ids there are. They run from 0 to `capacity - 1`."""
        return len(self._recorder.ledger.steps)

    @property
    def allocated(self) -> int:
        """How many ids were ever handed out. The next one is `allocated % capacity`."""
        return int(self._recorder.ledger.allocated)

    def allocate(self, count: int, *, optimizer: Optimizer) -> list[int]:
        """The next `count` ids of the ring. Every member makes the same call, and gets the same.

        It does not communicate. What was known of a reused id is forgotten, so audit an id before
        the ring comes round to it.

        Args:
            count: How many samples need an id, over all replicas.
            optimizer: The model's. One that `get_optimizer` did not make is watched from now on.
        """
        if (count := as_count("count", count, 0)) > self.capacity:
            raise ConfigError(
                f"count={count!r}, and the witness's capacity is {self.capacity}. Ask for 0 to "
                f"{self.capacity} ids, or install the witness with a larger capacity."
            )
        if not isinstance(optimizer, MegatronOptimizer):
            raise ConfigError(
                f"optimizer is a {type(optimizer).__name__}. Pass the model's Megatron optimizer."
            )
        self._recorder.watch(optimizer)
        return self._recorder.ledger.allocate(count).tolist()

    def audit(self, expected_ids: Iterable[int] | Tensor | None = None) -> Audit:
        """Compare the ids that were trained on with those that should have been.

        All members call it. It changes nothing, and covers every step since each id was allocated.

        Args:
            expected_ids: All the ids that should have been trained on so far. If ranks pass
                different ones, their union counts. The default is every id handed out.

        Raises:
            ConfigError: On every member, if any passed an id beyond the capacity, or if they have
                not allocated the same number of ids.
        """
        recorder, expected = self._recorder, torch.arange(self.capacity) < self.allocated

        def read_ids() -> int:
            if expected_ids is not None:
                expected.copy_(expected_mask(expected_ids, self.capacity))
            return self.allocated

        collective = Collective.of(recorder.groups)
        collective.require_same_number("audit ids", "The number of ids allocated", read_ids)
        places = [probe.place for probe in recorder.probes]
        return run_audit(recorder.ledger, places, expected, recorder.groups)
