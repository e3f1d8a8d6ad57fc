"""What a check found, in words and as data."""

import dataclasses
from typing import Any, Literal

import attrs

from pgkit.errors import PgkitError
from pgkit.layout.ranks import name_ranks
from pgkit.runner.hangs import Hang

Kind = Literal["copies", "output", "output gradient", "gradient", "norm", "weight"]
Outcome = Literal["equal", "differs", "cannot compare"]
_STATUS = {"equal": 0, "differs": 1, "cannot compare": 2}
_MOST_NAMES = 3


class IncomparableError(PgkitError, RuntimeError):
    """The two runs cannot be compared. The message says why."""

    hang: Hang | None = None


@attrs.frozen
class Difference:
    """The first thing that differs.

    Attributes:
        name: Of the module or the parameter, as in the model without parallelism.
        summary: A sentence on what differs.
        step: From 1. It is 0 for copies that differ from the start.
        ranks: Those of the first run on which it differs.
        error: The norm of the difference, over the norm of what is right.
        cause: The likely one, where the numbers show it.
        parameters: Those whose gradients differ in that step, in the order of execution.
    """

    kind: Kind
    name: str
    summary: str
    step: int
    ranks: tuple[int, ...]
    error: float
    cause: str | None = None
    parameters: tuple[str, ...] = ()

    def lines(self) -> list[str]:
        when = f"In step {self.step}" if self.step else "Before the first step"
        size = f"{100 * self.error:.3g}%" if self.error < 10 else f"{self.error:.3g} times its size"
        lines = [f"{when}, on {name_ranks(self.ranks).lower()}, it is off by {size}."]
        if self.cause:
            lines.append(f"Likely cause: {self.cause}")
        if others := [name for name in self.parameters if name != self.name]:
            more = f" and {len(others) - _MOST_NAMES} more" if len(others) > _MOST_NAMES else ""
            lines.append(f"Gradients that differ too: {', '.join(others[:_MOST_NAMES])}{more}.")
        return lines


@attrs.frozen
class Verdict:
    """The result of a check. `str` gives it in plain lines.

    Attributes:
        outcome: "equal", "differs" or "cannot compare".
        layout: The sizes that the program ran with, in words.
        difference: What differs first.
        corrections: Those of pgkit's that were seen to cure the difference.
        reason: Why the runs cannot be compared.
        hang: If that is a hang, its `waits`, and how the missing ranks have `ended`.
        compared: For "equal", how many things of each kind were compared.
        not_compared: For "equal", what it does not speak for.
        largest_error: For "equal", the largest relative difference of a gradient.
    """

    outcome: Outcome
    layout: str | None = None
    difference: Difference | None = None
    corrections: tuple[str, ...] = ()
    reason: str | None = None
    compared: dict[str, int] = attrs.field(factory=dict, hash=False)
    not_compared: tuple[str, ...] = ()
    largest_error: float | None = None
    hang: Hang | None = attrs.field(default=None, hash=False)

    @property
    def status(self) -> int:
        """The command's exit status."""
        return _STATUS[self.outcome]

    def to_dict(self) -> dict[str, Any]:
        """As `--json` prints it. An error that is not finite is `None`."""

        def finite(_owner: object, _field: object, value: object) -> object:
            if isinstance(value, Hang):
                return dataclasses.asdict(value)
            return None if isinstance(value, float) and not abs(value) < float("inf") else value

        return attrs.asdict(self, value_serializer=finite)

    def __str__(self) -> str:
        if self.difference:
            lines = [self.difference.summary, *self.difference.lines()]
            if self.corrections:
                names = " and ".join(self.corrections)
                lines.append(f"pgkit's correction {names} would cure this; `pgkit run` has it on.")
        elif self.reason:
            lines = self.reason.splitlines()
        else:
            counts = ", ".join(
                f"{count} {what.removesuffix('s') if count == 1 else what}"
                for what, count in self.compared.items()
            )
            bound = max(self.largest_error or 0, 1e-7)
            headline = f"{self.layout} gives what the program gives without model parallelism."
            if str(self.layout).startswith("DP"):
                headline = (
                    f"the copies stay the same over {self.layout}, but the program ran with no "
                    "model parallelism. Give it sizes above 1 to check more."
                )
            lines = [
                headline,
                f"Compared: {counts}. Gradients are within {bound:.0e}.",
                f"Not compared: {'; '.join(self.not_compared)}.",
            ]
        return f"{self.outcome}: " + "\n  ".join(lines)
