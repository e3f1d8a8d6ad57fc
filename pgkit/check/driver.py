"""Have a program run twice, and make a verdict of its ranks' reports."""

import tempfile
from collections.abc import Callable
from pathlib import Path

import attrs

from pgkit.check.corrections import bearing_on
from pgkit.check.records import MODEL_ROLES, CheckJob, Report, replicas_of
from pgkit.check.verdict import Difference, IncomparableError, Verdict
from pgkit.layout.ranks import name_ranks
from pgkit.runner.hangs import Hang

# It runs a job's ranks, and says what went wrong, if anything.
Start = Callable[[CheckJob], str | Hang | None]
_KINDS = ("output", "output gradient", "gradient", "norm", "copies", "weight")
_COUNTED = {
    "output": "outputs",
    "output gradient": "gradients of outputs",
    "gradient": "gradients of parameters",
    "norm": "shares of the norm",
    "weight": "updated weights",
}


def check(
    start: Start, world_size: int, steps: int, *, corrections: bool, needs_step: bool = True
) -> Verdict:
    """If one of pgkit's corrections may cure a difference, the check is repeated with them on."""

    def once(corrections: bool) -> tuple[Verdict, list[Report]]:
        with tempfile.TemporaryDirectory(prefix="pgkit-check-") as folder:
            job = CheckJob(Path(folder), world_size, steps, corrections, needs_step)
            try:
                first = _first_run(start, job)
                return _compare(start, job, first), first
            except IncomparableError as error:
                return Verdict("cannot compare", reason=str(error), hang=error.hang), []

    verdict, first = once(corrections)
    found = verdict.difference
    if corrections or not found or not (names := bearing_on(found, first)):
        return verdict
    again, _ = once(True)
    left = again.difference
    is_cured = again.outcome == "equal" or (
        left and left.name != found.name and not set(found.parameters[:1]) & set(left.parameters)
    )
    return attrs.evolve(verdict, corrections=names) if is_cured else verdict


def _reports(start: Start, job: CheckJob, which: str) -> list[Report]:
    trouble, reports = start(job), job.reports()
    for report in reports:
        # A rank that ends early, and says so, may only have met another's failure.
        if report.refusal and (job.first or report.parts or not trouble):
            raise IncomparableError(report.refusal)
    if len(reports) < job.world_size and not any(report.difference for report in reports):
        silent = set(range(job.world_size)) - {report.rank for report in reports}
        trouble = trouble or f"{name_ranks(silent)} left without a record."
        error = IncomparableError(f"{which} did not finish its steps.\n{trouble}")
        error.hang = trouble if isinstance(trouble, Hang) else None
        raise error
    return reports


def _first_run(start: Start, job: CheckJob) -> list[Report]:
    reports = _reports(start, job, "The program")
    if job.world_size == 1:
        raise IncomparableError("On one rank there is no parallelism to check. Give more ranks.")
    if not all(report.groups for report in reports):
        raise IncomparableError(
            "The model has none of Megatron's groups: no collection, no `mpu` and no tp_group. "
            "So nothing says how it is split."
        )
    if len({report.steps for report in reports}) > 1:
        raise IncomparableError("The ranks took different numbers of steps.")
    return reports


def _compare(start: Start, job: CheckJob, first: list[Report]) -> Verdict:
    replicas, steps = len(set(replicas_of(first).values())), first[0].steps
    layout = _describe(first, replicas)
    if misplaced := _misplaced(first):
        return Verdict("differs", layout, misplaced)
    # Without model parallelism the corrections change no number, and one averts a crash.
    second = CheckJob(job.folder, replicas, steps, True, job.needs_step, first=job)
    which = f"The reference, on {replicas} of the ranks and without model parallelism,"
    reports = _reports(start, second, which)
    if found := [report.difference for report in reports if report.difference]:
        earliest = min(found, key=lambda each: (each.step, _KINDS.index(each.kind)))
        same = (each for each in found if (each.kind, each.name) == (earliest.kind, earliest.name))
        ranks = tuple(sorted({rank for each in same for rank in each.ranks}))
        return Verdict("differs", layout, attrs.evolve(earliest, ranks=ranks))
    if any(report.steps != steps for report in reports):
        raise IncomparableError(f"{which} ended after fewer than the first run's {steps} steps.")
    kinds = (*_COUNTED, "unplaced")
    counts = {kind: len(set().union(*(r.compared[kind] for r in reports))) for kind in kinds}
    if not any(report.has_gradients for report in reports):
        raise IncomparableError("No parameter had a gradient other than zero.")
    compared = {"steps": steps} | {name: counts[k] for k, name in _COUNTED.items() if counts[k]}
    left_out = ["DP itself", "CUDA's kernels", "16-bit and 8-bit arithmetic", "dropout"]
    left_out.append("logged values")
    if counts["unplaced"]:
        left_out.append(f"{counts['unplaced']} activations that are split in another way")
    faint, clear = (set().union(*(r.compared[k] for r in reports)) for k in ("faint", "clear"))
    if names := sorted(map(str, faint - clear)):
        more = f" and {len(names) - 1} more" if names[1:] else ""
        left_out.append(f"gradients that stayed next to zero, of {names[0]}{more}")
    if first[0].size("tp") > 1 and "split" not in reports[0].traits:
        left_out.append("any split parameter, since the model is no larger without TP")
    if all(report.size(role) == 1 for report in first for role in MODEL_ROLES):
        left_out.append("any model parallelism, since this layout has none")
    largest = max(report.largest_error for report in reports)
    return Verdict(
        "equal", layout, compared=compared, not_compared=tuple(left_out), largest_error=largest
    )


def _misplaced(first: list[Report]) -> Difference | None:
    """A layer that is split over replicas mixes their data in the reference too."""
    for report in first:
        if report.misplaced and report.size("tp") > 1:
            name, ranks = report.misplaced
            summary = f"{name} is split over ranks of different DP replicas."
            cause = f"its tp_group is the wrong group. The model's is {report.groups['tp']}."
            return Difference("copies", name, summary, 0, ranks, 1.0, cause)
    return None


def _describe(first: list[Report], replicas: int) -> str:
    report = first[0]
    sizes = {role.upper(): report.size(role) for role in ("tp", "cp", "pp", "ep")}
    sizes |= {"VPP": 1 + max(report.chunk_of.values(), default=0), "DP": replicas}
    words = [f"{name} {size}" for name, size in sizes.items() if size > 1]
    if "sequence_parallel" in report.traits and sizes["TP"] > 1:
        words[0] += " with sequence parallelism"
    return ", ".join(words)
