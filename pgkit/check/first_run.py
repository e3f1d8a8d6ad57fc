"""Read the first run's records, for one rank of the reference."""

import math
import re
from collections import defaultdict

import attrs
import numpy as np
import torch
from torch import Tensor

from pgkit.check.models import view_of
from pgkit.check.records import (
    Blob,
    CheckJob,
    Key,
    Moment,
    Portion,
    Report,
    Spot,
    Stretch,
    replicas_of,
)
from pgkit.check.stages import renumber
from pgkit.check.verdict import IncomparableError
from pgkit.tensors.box import Box

_LAYER = re.compile(r".*?\b\d+\b")


@attrs.frozen(eq=False)
class RankPiece:
    """What one rank of the first run had.

    Attributes:
        box: For a parameter, its place within the reference's part.
        valid: Which elements that rank's optimizer applied, if not all.
    """

    report: Report
    values: Tensor
    box: Box = Box((), ())  # noqa: RUF009
    valid: Tensor | None = None


def mask_of(size: int, start: int, stop: int) -> Tensor | None:
    if stop - start == size:
        return None
    mask = torch.zeros(size, dtype=torch.bool)
    mask[start:stop] = True
    return mask


class FirstRun:
    """All ranks' reports, and the streams that they point into.

    Attributes:
        own: The reports of this DP replica.
        guessed: The parameters whose shards do not fit the reference's shape as they are declared.
    """

    def __init__(self, job: CheckJob, replica: int) -> None:
        self._job, self._replica, self.reports = job, replica, job.reports()
        self._replicas = replicas_of(self.reports)
        self.own = [report for report in self.reports if self._replicas[report.rank] == replica]
        self.guessed: set[str] = set()
        self.holders: dict[Key, list[tuple[Report, int, Portion]]] = defaultdict(list)

    def align(self, model: str, lists: dict[str, int]) -> None:
        """Call it before reading a model's records, with the lengths of the reference's lists."""
        for path, length in lists.items():
            renumber(self.reports, model, path, length)
        self.holders.clear()
        for report in self.reports:
            for number, parts in report.parts.items():
                for part in parts:
                    self.holders[part.key].append((report, number, part))

    def read(self, report: Report, blob: Blob) -> Tensor:
        file, count = self._job.stream(report.rank), math.prod(blob.shape)
        values = np.fromfile(file, blob.dtype, count, offset=blob.offset)
        return torch.from_numpy(values).view(blob.shape)

    def stages_at(self, spot: Spot) -> list[list[tuple[Report, Blob]]]:
        """This replica's records of a spot, for each pipeline stage that has any, in order."""
        stages = defaultdict(list)
        for report in self.own:
            for chunk, blob in report.spots.get(spot, {}).items():
                stages[chunk, report.index("pp")].append((report, blob))
        return [stages[stage] for stage in sorted(stages)]

    def begins_a_stage(self, path: str) -> bool:
        """Whether a module is in the first layer of any stage but the first."""
        first_layers: dict[tuple[int, int], str] = {}
        for report in self.own:
            for spot, chunks in report.spots.items():
                if layer := _LAYER.match(spot.path):
                    for chunk in chunks:
                        first_layers.setdefault((chunk, report.index("pp")), layer[0])
        layer = _LAYER.match(path)
        later = [first_layers[stage] for stage in sorted(first_layers)[1:]]
        return layer is not None and layer[0] in later

    def pieces_of(self, stage: list[tuple[Report, Blob]]) -> list[RankPiece]:
        return [RankPiece(report, self.read(report, blob)) for report, blob in stage]

    def pieces(self, moment: Moment, part: Portion, name: str) -> list[RankPiece]:
        """Those that overlap `part`, with this replica's last. Other replicas' are there if this
        one has only some elements, and for weights, the first replica's always are."""
        found = []
        for report, number, theirs in self.holders.get(part.key, ()):
            box, run = self._place(report, theirs, part, name), report.runs.get((moment, number))
            if run and (shared := box.intersect(part.box)):
                found.append((report, run, theirs, box, shared))
        found.sort(key=lambda each: self._replicas[each[0].rank] == self._replica)
        whole = {
            shared
            for report, run, _, _, shared in found
            if self._replicas[report.rank] == self._replica and run.stop - run.start == run.size
        }
        if sum(box.numel for box in whole) >= part.box.numel:
            wanted = {self._replica, 0} if moment[0] == "weight" else {self._replica}
            found = [each for each in found if self._replicas[each[0].rank] in wanted]
        pieces = []
        for report, run, theirs, box, shared in found:
            index, mask = shared.slices_in(box), mask_of(run.size, run.start, run.stop)
            values = view_of(self._elements(report, run), theirs)[index]
            valid = None if mask is None else view_of(mask, theirs)[index]
            pieces.append(RankPiece(report, values, shared.within(part.box.offset), valid))
        return pieces

    def times_in_norm(self, step: int, key: Key) -> dict[tuple[int, ...], int]:
        """For each group that sums a norm, how many elements of the tensor it counts."""
        counts: dict[tuple[int, ...], int] = {}
        held = [
            (report, report.runs[("gradient", step), number], part, report.in_norm[step, number])
            for report, number, part in self.holders[key]
            if (step, number) in report.in_norm
        ]
        for group in {group for *_, (_, group) in held}:
            counts[group] = 0
            for report, run, part, (counted, _) in held:
                if counted and report.rank in group:
                    mask = mask_of(run.size, run.start, run.stop)
                    own = part.box.numel if mask is None else int(view_of(mask, part).sum())
                    counts[group] += own
        return counts

    def _elements(self, report: Report, run: Stretch) -> Tensor:
        if run.blob is None:
            return torch.zeros(run.size)
        values = self.read(report, run.blob)
        if len(values) == run.size:
            return values
        return torch.nn.functional.pad(values, (run.start, run.size - run.stop))

    def _place(self, report: Report, theirs: Portion, part: Portion, name: str) -> Box:
        """A parameter may be split without saying so, or say so and be whole."""
        if theirs.whole == part.whole:
            return theirs.box
        self.guessed.add(name)
        if theirs.box.shape == part.whole:
            return Box.whole(part.whole)
        for axis, length in enumerate(theirs.whole if theirs.box.shape == theirs.whole else ()):
            for role in ("tp", "ep") if axis or "expert" not in name else ("ep", "tp"):
                if theirs.box.along(axis, 0, length * report.size(role)).shape == part.whole:
                    return theirs.box.along(axis, length * report.index(role), length)
        raise IncomparableError(
            f"{name} has the shape {list(theirs.whole)} in the first run, and {list(part.whole)} "
            "without model parallelism. Take sizes from the groups, or give --reference."
        )
