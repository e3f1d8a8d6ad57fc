"""`pgkit check` on a GPT of 100M parameters, beside the program's own two steps."""

import resource
import subprocess
import sys
import time

import psutil

from benchmarks.table import Row, print_table

PROGRAM = ("--nproc", "2", "-m", "benchmarks._checked_program")


def cost(command: str) -> tuple[float, float, float]:
    """Seconds, CPU seconds, and the peak of all its processes' resident megabytes together."""
    before, start, peak = resource.getrusage(resource.RUSAGE_CHILDREN), time.perf_counter(), 0
    with subprocess.Popen([sys.executable, "-m", "pgkit", command, *PROGRAM]) as process:
        root = psutil.Process(process.pid)
        while process.poll() is None:
            try:
                family = [root, *root.children(recursive=True)]
                peak = max(peak, sum(each.memory_info().rss for each in family))
            except psutil.NoSuchProcess:
                continue
            time.sleep(0.25)
    assert process.returncode == 0
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    used = after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime
    return time.perf_counter() - start, used, peak / 2**20


def measure() -> list[Row]:
    figures = ("time", "s"), ("CPU time", "s"), ("peak memory", "MiB")
    return [
        Row(f"check of 100M parameters at TP 2, {what}", unit, checked, "its two steps", own)
        for (what, unit), own, checked in zip(figures, cost("run"), cost("check"), strict=True)
    ]


if __name__ == "__main__":
    print_table({"check": measure()})
