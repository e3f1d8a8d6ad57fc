"""What the command says of a whole program, without its sandbox and its new interpreters."""

import functools

from pgkit.check import driver
from pgkit.check.observing import observing
from pgkit.collections import replace_mpu
from pgkit.emulation.engine.supply import supply
from pgkit.testing import comparing
from tests.warm import call_after


def check_main(main, nproc, *, steps=2, corrections=False):
    """The verdict on `main()`, which must pickle, and calls `init_process_group` itself."""
    return call_after(_supply_the_engine, _check, main, nproc, steps, corrections)


def _supply_the_engine():
    supply()
    with replace_mpu():
        pass


def _check(main, nproc, steps, corrections):
    start = functools.partial(comparing.run_job, _as_a_program, main, None, 300.0)
    return driver.check(start, nproc, steps, corrections=corrections)


def _as_a_program(job, main):
    with job.switched(), replace_mpu(), observing(job):
        main()
