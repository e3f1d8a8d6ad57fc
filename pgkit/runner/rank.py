"""Run a program as one rank, as `python` would."""

import contextlib
import ctypes
import logging
import os
import runpy
import sys
from collections.abc import Callable, Sequence
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import ModuleType

from pgkit.upstream.collector import one_collection

# Never closed: the program's threads and exit handlers run after its last line.
_for_the_process = contextlib.ExitStack()
# Nor is it freed, which would close it while Python takes its modules apart.
ctypes.pythonapi.Py_IncRef(ctypes.py_object(_for_the_process))


@one_collection()
def _enter_the_block() -> None:
    import torch

    from pgkit.emulation.engine.supply import supply

    if on_cpu := not torch.cuda.is_available():
        supply()  # Megatron looks for Transformer Engine as it is imported
    from pgkit.collections import replace_mpu
    from pgkit.emulation.programs import spawned_processes

    _for_the_process.enter_context(replace_mpu())
    if on_cpu:
        _for_the_process.enter_context(spawned_processes(_enter_in_a_spawned_process))


def _enter_in_a_spawned_process() -> None:
    """The rank has said that there is no GPU."""
    logging.getLogger("pgkit").addFilter(lambda record: "there is no GPU," not in str(record.msg))
    _enter_the_block()


def run_program(
    target: str,
    arguments: Sequence[str],
    *,
    module: bool,
    audit: bool,
    around: Callable[[], contextlib.AbstractContextManager[object]] = contextlib.nullcontext,
) -> None:
    """`around` is entered inside `replace_mpu()`, just before the program's first line."""
    sys.argv = [target, *arguments]
    # Before Megatron is imported, since a checkout of Megatron-LM has its own beside its scripts.
    sys.path[0] = os.getcwd() if module else str(Path(target).resolve().parent)
    from pgkit.runner.watch import watched

    with watched():
        _enter_the_block()
        with around():
            _run_as_main(target, module=module, audit=audit)


def _run_as_main(target: str, *, module: bool, audit: bool) -> None:
    from pgkit.runner.reads import reported_at_the_end

    # What a spawned process sends back names the script's classes by this module.
    alias = sys.modules["__mp_main__"] = ModuleType("__mp_main__")
    vars(alias)["__getattr__"] = lambda name: getattr(sys.modules["__main__"], name)
    with reported_at_the_end() if audit else contextlib.nullcontext():
        main = sys.modules["__main__"] = ModuleType("__main__")
        if module:
            runpy.run_module(target, run_name="__main__", alter_sys=True)
        else:
            # runpy would put the old __main__ back, which the program's helper processes import.
            main.__file__ = os.path.abspath(target)
            main.__loader__ = loader = SourceFileLoader("__main__", main.__file__)
            exec(loader.source_to_code(Path(target).read_bytes(), main.__file__), vars(main))
