"""Set one rank up for one of the two runs. Importing this imports Megatron."""

import contextlib
import os
from collections.abc import Iterator

from pgkit.check.first_run import FirstRun
from pgkit.check.observer import Observer, Sink
from pgkit.check.recorder import FirstRunWriter
from pgkit.check.records import CheckJob, Report
from pgkit.check.reference import Reference
from pgkit.upstream.megatron import forcing


@contextlib.contextmanager
def observing(job: CheckJob) -> Iterator[Observer]:
    """Enter it inside `replace_mpu()` or `activate()`."""
    report = Report(int(os.environ["RANK"]))
    sink: Sink
    if job.first:
        first = FirstRun(job.first, report.rank)
        vocabularies = set().union(*(each.vocabularies for each in first.reports))
        masked = any("masked_padding" in each.traits for each in first.reports)
        forced = forcing.for_the_reference(job.world_size, vocabularies, masked=masked)
        sink = Reference(first, report)
    else:
        forced, sink = forcing.for_the_first_run(), FirstRunWriter(job, report)
    observer = Observer(job, report, sink)
    with forced, observer.attached():
        yield observer
