"""Run every benchmark, or those named, and print one table."""

import argparse
import multiprocessing
import pkgutil
import pyclbr
import sys
import traceback
from concurrent.futures import ProcessPoolExecutor

import benchmarks
from benchmarks.table import print_table, rows_of


def benchmark_names() -> list[str]:
    """The modules that define `measure()`. They are read, not imported."""
    names = (module.name for module in pkgutil.iter_modules(benchmarks.__path__))
    return [name for name in names if "measure" in pyclbr.readmodule_ex(f"benchmarks.{name}")]


def main() -> int:
    known = benchmark_names()
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"from {', '.join(known)}")
    names = list(dict.fromkeys(parser.parse_args().names)) or known
    if unknown := [name for name in names if name not in known]:
        parser.error(f"no benchmark is called {unknown[0]!r}. Choose from {', '.join(known)}.")

    sections = {}
    for name in names:
        print(f"measuring {name}", file=sys.stderr)
        # A new process each, so that none inherits another's imports, groups or heap.
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            try:
                sections[name] = process.submit(rows_of, name).result()
            except Exception:
                traceback.print_exc()
    print_table(sections)
    if failed := [name for name in names if name not in sections]:
        print(f"failed: {', '.join(failed)}", file=sys.stderr)
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
