"""`pytest --simulated-gpu`: the session, its ranks and all that they start have the device."""

import multiprocessing
import os
from pathlib import Path

from pgkit.testing import launch
from tests.simulated_gpu.installing import install

SITE = Path(__file__).with_name("site")


def begin():
    """Call it before Megatron is imported, and before the first ranks are started."""
    install()
    paths = [str(SITE), *filter(None, [os.environ.get("PYTHONPATH")])]
    os.environ["PYTHONPATH"] = os.pathsep.join(paths)
    launch.process_context = _always_forking


def _always_forking(cuda, preloaded):
    """Unlike CUDA, the simulation survives a fork, so its ranks start as fast as those on gloo."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["tests.simulated_gpu.preload", *preloaded])
    return context
