"""Reasons to think that the reference is another model than the first run's.

A difference may then be the check's own doing, so it is not called a fault.
"""

import math

from pgkit.check.first_run import FirstRun, RankPiece
from pgkit.check.measures import ROUNDING, error_of
from pgkit.check.models import Held, flat, view_of
from pgkit.check.records import Key, Portion
from pgkit.check.verdict import Difference, IncomparableError

_OWN_SIZE = "If the program has a size of its own, take it from the group, or give --reference."


class Doubts:
    """Show it each part of each tensor, before the reference takes the first run's values.

    Attributes:
        is_split: Whether any rank of the first run had less than the reference.
    """

    def __init__(self, first: FirstRun) -> None:
        self._first, self.is_split = first, False
        self._seen: set[Key] = set()
        self._guessed: set[str] = set()
        self._only_marked: set[str] = set()
        self._on_several_stages: dict[str, bool] = {}
        self._loose: str | None = None

    def see(
        self, held: Held, name: str, part: Portion, pieces: list[RankPiece], *, is_loose: bool
    ) -> None:
        own = view_of(flat(held.tensor), part)
        self._seen.add(part.key)
        self.is_split |= any(
            sum(piece.box.numel for piece in pieces if piece.report is report) < part.box.numel
            for report in self._first.own
        )
        if held.is_parameter:
            is_shared = len({piece.report.index("pp") for piece in pieces}) > 1
            self._on_several_stages[held.model] = (
                self._on_several_stages.get(held.model, True) and is_shared
            )
        is_guessed = name in self._first.guessed
        if not (is_guessed or is_loose):
            return
        # A program that cuts its shards from a seeded whole thereby shows where they belong.
        is_same = all(error_of(piece.values, own[piece.box.slices]) <= ROUNDING for piece in pieces)
        if is_loose and (not is_same or self._first.own[0].size("pp") > 1):
            self._loose = name
        if is_guessed and not is_same:
            self._guessed.add(name)
            holders = self._first.holders[part.key]
            if any(theirs.box.shape == part.whole for _, _, theirs in holders):
                self._only_marked.add(name)

    def weigh(self, found: Difference, *, is_explained: bool, draws: bool) -> None:
        """Raise if `found` may be no fault. A sum or a factor that fits explains it."""
        if reason := self._reason(found, is_explained, draws):
            raise IncomparableError(f"{reason[0]}, and {found.summary}\n{reason[1]}")

    def _reason(self, found: Difference, is_explained: bool, draws: bool) -> tuple[str, str] | None:
        at_the_start = found.kind == "copies" and not found.step
        for model in (model for model, is_shared in self._on_several_stages.items() if is_shared):
            return (
                f"Several pipeline stages have all of {model} under the same names",
                f"Keep a stage's layers in a list inside one module. {_OWN_SIZE}",
            )
        if at_the_start and found.name in self._only_marked:
            return f"{found.name} is marked as split, but is no larger in the reference", _OWN_SIZE
        if (at_the_start or found.kind == "output") and self._has_not_grown():
            return "The model is no larger without model parallelism", _OWN_SIZE
        if self._loose:
            return (
                f"The reference could not start from the first run's {self._loose}",
                "Put it in a module that the program calls, as model(...).",
            )
        if found.kind != "output" or is_explained:
            return None
        if self._guessed:
            return (
                f"{min(self._guessed)} does not say how it is split",
                "Give it Megatron's tensor_model_parallel and partition_dim, or declare it in "
                "sharded_state_dict.",
            )
        if draws:
            return (
                "The model draws random numbers, which depend on the layout",
                "Turn its noise off for the check.",
            )
        return None

    def _has_not_grown(self) -> bool:
        is_yet_to_come = any(
            key not in self._seen and part.box.numel < math.prod(part.whole)
            for key, holders in self._first.holders.items()
            for _, _, part in holders
        )
        should_grow = any(self._first.own[0].size(role) > 1 for role in ("tp", "pp", "ep"))
        return should_grow and not (self.is_split or is_yet_to_come)
