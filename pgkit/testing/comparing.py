"""`pgkit check`'s comparison, on warm ranks."""

import functools
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING

from pgkit.arguments import as_count
from pgkit.check import driver
from pgkit.check.records import CheckJob
from pgkit.check.verdict import Verdict
from pgkit.errors import ConfigError, PgkitError
from pgkit.layout import Layout
from pgkit.testing.launch import RankError, run_ranks

if TYPE_CHECKING:
    from pgkit.collections import ProcessGroupCollection


class CheckError(PgkitError, AssertionError):
    """A layout differs from the run without model parallelism, or cannot be compared with it.

    Attributes:
        verdict: What was found.
    """

    verdict: Verdict


def check_layouts(
    fn: "Callable[[ProcessGroupCollection], object]",
    layouts: Layout | Iterable[Layout],
    *,
    steps: int = 2,
    corrections: bool = True,
    timeout: float = 120.0,
) -> list[Verdict]:
    """Assert that `fn(groups)` computes on each layout what it does without model parallelism.

    ```python
    check_layouts(train, [Layout(tp=2), Layout(pp=2), Layout(4, cp=2)])
    ```

    Args:
        fn: A function at the top level of a module. It runs on local ranks, inside `activate()`
            and with seeded random streams. It builds a model, and takes optimizer steps or just
            runs backward. Its data may depend on `groups.dp.rank()` alone.
        layouts: Each is compared with its DP replicas alone.
        steps: The most optimizer steps to compare.
        corrections: Whether pgkit's corrections of Megatron are on, as in any collection.
        timeout: Seconds for each run.

    Returns:
        Each layout's verdict, which is "equal".

    Raises:
        CheckError: At the first layout with another verdict.
    """
    listed = [layouts] if isinstance(layouts, Layout) else list(layouts)
    if not listed or not all(isinstance(layout, Layout) for layout in listed):
        raise ConfigError(f"layouts={listed!r} is not one or more layouts. Give Layout objects.")
    steps, verdicts = as_count("steps", steps), []
    for layout in listed:
        start = functools.partial(run_job, _on_a_collection, (fn, layout), "gloo", timeout)
        verdict = driver.check(
            start, layout.world_size, steps, corrections=corrections, needs_step=False
        )
        if verdict.outcome != "equal":
            error = CheckError(f"{layout!r} {verdict}")
            error.verdict = verdict
            raise error
        verdicts.append(verdict)
    return verdicts


def run_job(
    body: Callable[..., None], work: object, backend: str | None, timeout: float, job: CheckJob
) -> str | None:
    """Call `body(job, work)` on the job's ranks, and say what went wrong, if anything."""
    try:
        run_ranks(body, job.world_size, job, work, backend=backend, timeout=timeout)
    except RankError as error:
        return str(error)
    return None


def _on_a_collection(job: CheckJob, work: tuple[Callable[..., object], Layout]) -> None:
    from pgkit.check.observing import observing
    from pgkit.collections import ProcessGroupCollection

    fn, layout = work
    layout = Layout(job.world_size) if job.first else layout
    with job.switched(), ProcessGroupCollection.create(layout) as groups:
        groups.rng.seed(0)
        with groups.activate(), observing(job):
            fn(groups)
