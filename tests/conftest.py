from pathlib import Path

import pytest
import torch
from hypothesis import HealthCheck, settings

from tests.on_nccl import runs_on_nccl

pytest_plugins = ["pytester"]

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


def pytest_collection_modifyitems(config, items):
    if config.getoption("rank_backend") != "nccl":
        return
    runs = {item: runs_on_nccl(item, Path(__file__).parent) for item in items}
    config.hook.pytest_deselected(items=[item for item in items if not runs[item]])
    items[:] = filter(runs.get, items)


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    is_simulated = item.config.getoption("simulated_gpu")
    if item.get_closest_marker("simulated_gpu") and not is_simulated:
        pytest.skip("needs --simulated-gpu")
    if item.get_closest_marker("real_gpu") and is_simulated:
        pytest.skip("needs a real GPU")
