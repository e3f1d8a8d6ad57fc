"""Imported once by the forkserver of `megatron_suite`, so that no rank pays for these imports."""

import atexit
import contextlib
import gc
import os
import warnings
from importlib import import_module

import pgkit

_for_the_process = contextlib.ExitStack()

if modules := os.environ.get("MEGATRON_SUITE_IMPORTS"):
    os.environ["CUDA_VISIBLE_DEVICES"] = ""  # CUDA does not survive a fork
    _for_the_process.enter_context(pgkit.replace_mpu())
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for module in modules.split():
            with contextlib.suppress(Exception):  # the file that needs it reports that
                import_module(module)
    gc.freeze()
    atexit.register(_for_the_process.close)
    atexit.register(gc.unfreeze)  # or triton reports its frozen objects as leaks
