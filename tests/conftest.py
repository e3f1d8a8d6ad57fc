import atexit
import functools
import gc
import os
from pathlib import Path

import pytest
import torch
from hypothesis import HealthCheck, settings

from pgkit.testing import launch, plugin
from tests import warm
from tests.on_nccl import runs_on_nccl
from tests.seeded import seed_torch

pytest_plugins = ["pytester"]
# Most ranks would import these on first use. The server of ranks passes over one that is absent.
PRELOADED = ["pgkit.hf", "pgkit.recovery", "pgkit.reshard.resharder", "pgkit.witness"]
PRELOADED += ["safetensors.torch", "torch.profiler._cupti_monitor", "torch.utils.serialization"]
PRELOADED += ["tests.seeded"]
# Each client of a store asks DNS for a name. A lost answer would cost 5 s, more than some timeouts.
os.environ.setdefault("RES_OPTIONS", "timeout:1 attempts:5")

settings.register_profile(
    "pgkit", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("pgkit")


def pytest_addoption(parser):
    parser.addoption(
        "--simulated-gpu",
        action="store_true",
        help="give the tests and their ranks the simulated GPU of tests/simulated_gpu",
    )


@pytest.hookimpl(tryfirst=True)  # before --rank-backend looks for a GPU
def pytest_configure(config):
    if config.getoption("simulated_gpu"):
        from tests.simulated_gpu import session

        session.begin()
    plain = launch.process_context
    launch.process_context = lambda cuda, preloaded: plain(cuda, [*preloaded, *PRELOADED])


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Collecting imports millions of objects that stay, so the garbage collector skips them."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        atexit.register(gc.unfreeze)  # or triton reports its frozen objects as leaks
        gc.enable()


def pytest_itemcollected(item):
    if item.path.parent.name in ("hf", "families"):
        item.add_marker("hf")


def pytest_collection_modifyitems(config, items):
    if config.getoption("rank_backend") != "nccl":
        return
    runs = {item: runs_on_nccl(item, Path(__file__).parent) for item in items}
    config.hook.pytest_deselected(items=[item for item in items if not runs[item]])
    items[:] = filter(runs.get, items)


def pytest_runtest_setup(item):
    seed_torch()
    if item.get_closest_marker("cuda") and not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    is_simulated = item.config.getoption("simulated_gpu")
    if item.get_closest_marker("simulated_gpu") and not is_simulated:
        pytest.skip("needs --simulated-gpu")
    if item.get_closest_marker("real_gpu") and is_simulated:
        pytest.skip("needs a real GPU")


@pytest.fixture(autouse=True)
def _warm_ranks(request):
    marker = request.node.get_closest_marker("warm")
    with pytest.MonkeyPatch.context() as changed:
        if marker and marker.args[0] and request.config.getoption("rank_backend") == "gloo":
            run_ranks = functools.partial(warm.run_ranks_after, warm.WARM_UPS[marker.args[0]])
            for module in (plugin, request.module):
                changed.setattr(module, "run_ranks", run_ranks, raising=False)
        yield
