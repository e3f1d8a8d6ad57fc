"""What the command says of a whole program, without its sandbox and its new interpreters."""

import functools
import gc
import multiprocessing
from concurrent.futures import ProcessPoolExecutor

from pgkit.check import driver
from pgkit.check.observing import observing
from pgkit.collections import replace_mpu
from pgkit.emulation.engine.supply import supply
from pgkit.testing import comparing, launch


def check_main(main, nproc, *, steps=2, corrections=False):
    """The verdict on `main()`, which must pickle, and calls `init_process_group` itself."""
    return _server().submit(_check, main, nproc, steps, corrections).result()


@functools.cache
def _server():
    """Supplying Transformer Engine takes seconds, so ranks fork from a process that has it."""
    context = launch.process_context(False, ["pytest", "hypothesis", "pgkit.testing.preload"])
    return ProcessPoolExecutor(1, context, _warm_up)


def _warm_up():
    supply()
    with replace_mpu():
        pass
    launch.process_context = lambda *_: multiprocessing.get_context("fork")
    gc.freeze()


def _check(main, nproc, steps, corrections):
    start = functools.partial(comparing.run_job, _as_a_program, main, None, 300.0)
    return driver.check(start, nproc, steps, corrections=corrections)


def _as_a_program(job, main):
    with job.switched(), replace_mpu(), observing(job):
        main()
