"""Ranks that fork from a process which has done what would take each of them seconds.

A test marked `warm(name)` gets such ranks from its `ranks` mark and from its module's `run_ranks`.
Leave the mark off a test of what happens the first time.
"""

import functools
import gc
import multiprocessing
import os
import pickle
from concurrent.futures import ProcessPoolExecutor
from importlib import import_module

from pgkit.testing import launch
from pgkit.upstream.torch.pickling import dumps


def engine():
    """The first `replace_mpu()` of a process parses much of Megatron, and later ones do not."""
    from pgkit.emulation.engine.supply import supplied

    with supplied():
        pass


def transformers():
    import_module("transformers.modeling_utils")


WARM_UPS = {"engine": engine, "transformers": transformers}


def run_ranks_after(warm_up, *args, **options):
    """`run_ranks(*args, **options)`, on ranks that find `warm_up()` done."""
    return call_after(warm_up, launch.run_ranks, *args, **options)


def call_after(warm_up, function, *args, **options):
    call = dumps(functools.partial(function, *args, **options))
    done = _server(warm_up).submit(_call, call, dict(os.environ), os.getcwd())
    return pickle.loads(done.result())


@functools.cache
def _server(warm_up):
    context = launch.process_context(False, ["pytest", "hypothesis", "pgkit.testing.preload"])
    return ProcessPoolExecutor(1, context, _prepare, (warm_up,))


def _prepare(warm_up):
    warm_up()
    launch.process_context = lambda *_: multiprocessing.get_context("fork")
    gc.freeze()


def _call(call, environment, folder):
    os.environ.clear()
    os.environ.update(environment, CUDA_VISIBLE_DEVICES="")  # CUDA does not survive a fork
    os.chdir(folder)
    return dumps(pickle.loads(call)())
