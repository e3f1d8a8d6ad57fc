"""What the ranks of a check leave on disk: a stream of tensors, and at the end a report."""

import pickle
from collections import defaultdict
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Literal, NamedTuple

import attrs

from pgkit.check.verdict import Difference
from pgkit.tensors.box import Box

MODEL_ROLES = ("tp", "cp", "pp", "ep", "expt_tp")
Groups = dict[str, tuple[int, ...]]  # the global ranks of each role that a rank was seen to have
Key = tuple[str, str, tuple[int, ...]]  # a model, a checkpoint's key, and which layer or expert
Moment = tuple[Literal["gradient", "weight"], int]  # with its step; the first weights have step 0


class Spot(NamedTuple):
    """One tensor of one forward pass, under the same name on every layout.

    A step's passes without gradients, such as a teacher's, count down from microbatch -1.
    """

    kind: Literal["input", "output", "output gradient"]
    step: int
    model: str
    microbatch: int
    path: str
    call: int = 0


@attrs.frozen
class Blob:
    """A tensor in a rank's stream."""

    offset: int
    shape: tuple[int, ...]
    dtype: str


@attrs.frozen
class Portion:
    """One box of a whole tensor, and where it lies in the memory of a rank's parameter."""

    key: Key
    whole: tuple[int, ...]
    box: Box
    stride: tuple[int, ...]
    offset: int


@attrs.frozen
class Stretch:
    """The elements of a parameter of `size`, from `start` to `stop`. No blob means zeros."""

    size: int
    start: int
    stop: int
    blob: Blob | None


@attrs.define
class Report:
    """A rank's account of its run.

    Attributes:
        refusal: Why it cannot be compared.
        traits: The features in use that bear on the reference or on the verdict's words.
        chunk_of: The virtual stage of each parameter and buffer, by its number.
        lists: By model, path and virtual stage, the length of each list that numbers from 0.
        parts: Of each parameter and buffer, by its number on this rank.
        spots: By virtual stage.
        in_norm: By step and parameter, whether the norm counts it, and over which ranks.
        misplaced: A layer whose TP group is not the model's, and that group's ranks.
    """

    rank: int
    groups: Groups = attrs.Factory(dict)
    steps: int = 0
    refusal: str | None = None
    traits: set[str] = attrs.Factory(set)
    vocabularies: set[int] = attrs.Factory(set)
    chunk_of: dict[int, int] = attrs.Factory(dict)
    lists: dict[tuple[str, str, int], int] = attrs.Factory(dict)
    misplaced: tuple[str, tuple[int, ...]] | None = None
    # The first run's:
    parts: dict[int, list[Portion]] = attrs.Factory(dict)
    spots: dict[Spot, dict[int, Blob]] = attrs.Factory(dict)
    runs: dict[tuple[Moment, int], Stretch] = attrs.Factory(dict)
    norms: dict[int, list[float]] = attrs.Factory(dict)
    in_norm: dict[tuple[int, int], tuple[bool, tuple[int, ...]]] = attrs.Factory(dict)
    # The reference's:
    difference: Difference | None = None
    compared: dict[str, set[object]] = attrs.Factory(lambda: defaultdict(set))
    has_gradients: bool = False
    largest_error: float = 0.0

    def size(self, role: str) -> int:
        return len(self.groups.get(role, ())) or 1

    def index(self, role: str) -> int:
        return self.groups.get(role, (self.rank,)).index(self.rank)


@attrs.frozen
class CheckJob:
    """One of the two runs.

    Attributes:
        corrections: Whether pgkit's are on.
        needs_step: If not, gradients that no optimizer has taken by the end count as a step.
    """

    folder: Path
    world_size: int
    steps: int
    corrections: bool
    needs_step: bool = True
    first: "CheckJob | None" = None

    def switched(self) -> AbstractContextManager[object]:
        """Enter it before any patch is applied."""
        from pgkit.upstream.patches import turned_off  # it loads torch

        return turned_off() if self.corrections else turned_off("correction")

    def stream(self, rank: int) -> Path:
        return self.folder / f"{rank}.tensors"

    def _file(self, rank: int, ending: str = "report") -> Path:
        return self.folder / f"{'reference' if self.first else 'first'}-{rank}.{ending}"

    def submit(self, report: Report) -> None:
        (draft := self._file(report.rank, "draft")).write_bytes(pickle.dumps(report))
        draft.replace(self._file(report.rank))
        if report.refusal:
            self._file(0, "refused").touch()

    def is_over(self) -> bool:
        """Whether every rank has reported, or one has found that there is no use in going on."""
        reported = (self._file(rank).exists() for rank in range(self.world_size))
        return self._file(0, "refused").exists() or all(reported)

    def reports(self) -> list[Report]:
        files = map(self._file, range(self.world_size))
        return [pickle.loads(file.read_bytes()) for file in files if file.exists()]


def replicas_of(reports: list[Report]) -> dict[int, int]:
    """Each rank's DP replica. Without a DP group, TP, CP and PP join the ranks of one."""
    if all("dp" in report.groups for report in reports):
        return {report.rank: report.index("dp") for report in reports}
    lead = {report.rank: report.rank for report in reports}
    for role in ("tp", "cp", "pp"):
        lead = {r.rank: min(lead[peer] for peer in r.groups.get(role, [r.rank])) for r in reports}
    leads = sorted(set(lead.values()))
    return {rank: leads.index(first) for rank, first in lead.items()}
