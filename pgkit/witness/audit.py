"""What an audit finds."""

from collections.abc import Mapping

import attrs
import torch
from torch import Tensor

from pgkit.collections import ProcessGroupCollection
from pgkit.witness.flags import by_place, on_any_rank
from pgkit.witness.ledger import Ledger
from pgkit.witness.probe import ENDS


@attrs.frozen
class StageAudit:
    """What the witness before or after one chunk's decoder found.

    Attributes:
        missing: Expected ids whose gradient was not applied here.
        unexpected: Other ids whose gradient was.
    """

    missing: list[int]
    unexpected: list[int]


@attrs.frozen
class Audit:
    """The result of `Witness.audit`. It is the same on every rank, and its lists are sorted.

    Attributes:
        missing: Expected ids whose gradient was not applied, on one stage or on all.
        unexpected: Other ids whose gradient was applied somewhere.
        repeated: Ids whose gradient was applied in more than one step.
        by_stage: The findings at each `(stage, "head")` and `(stage, "tail")`. Stages count the
            model's chunks from the embedding on: `vp_stage * pp + pp_rank`.
    """

    missing: list[int]
    unexpected: list[int]
    repeated: list[int]
    by_stage: Mapping[tuple[int, str], StageAudit] = attrs.field(repr=False)

    @property
    def ok(self) -> bool:
        """Whether the expected ids, and no others, were each trained on in exactly one step."""
        return not (self.missing or self.unexpected or self.repeated)


def run_audit(
    ledger: Ledger, places: list[int], expected: Tensor, groups: ProcessGroupCollection
) -> Audit:
    """Each rank answers for its own `places`, so a step that only some ranks applied shows."""
    expected = on_any_rank(expected, groups)
    own = {}
    for place in places:
        wholly, partly = ledger.at(place)
        own[place] = torch.stack([expected & ~wholly, partly & ~expected])
    lacking = torch.stack([flags[0] for flags in own.values()]).any(0)
    found = torch.stack([lacking, (ledger.steps > 0) & ~expected, ledger.steps > 1])
    found = on_any_rank(found, groups)
    ids = found[:2].any(0).nonzero().flatten()
    stages = by_place({p: flags[:, ids] for p, flags in own.items()}, len(ledger.masks), groups)
    missing, unexpected, repeated = (flags.nonzero().flatten().tolist() for flags in found)
    by_stage = {
        (place // 2, ENDS[place % 2]): StageAudit(ids[flags[0]].tolist(), ids[flags[1]].tolist())
        for place, flags in enumerate(stages)
    }
    return Audit(missing, unexpected, repeated, by_stage)
