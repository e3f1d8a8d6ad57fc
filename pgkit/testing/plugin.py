"""The pytest plugin: `@pytest.mark.ranks(n)` runs a test's body on n ranks."""

import contextlib
import functools
import inspect

import pytest

from pgkit.errors import ConfigError
from pgkit.testing.launch import RankError, mpu_replaced_everywhere, nccl_for_gloo, run_ranks


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.getgroup("pgkit").addoption(
        "--rank-backend",
        choices=["gloo", "nccl"],
        default="gloo",
        help="with nccl, ranks that would use gloo run on the GPUs, and share them if need be",
    )
    parser.getgroup("pgkit").addoption(
        "--replace-mpu",
        action="store_true",
        help="run the tests, and the ranks that they start, inside pgkit.replace_mpu()",
    )


def pytest_load_initial_conftests(early_config: pytest.Config) -> None:
    if early_config.known_args_namespace.replace_mpu:  # a conftest may already ask for a GPU
        session = contextlib.ExitStack()
        early_config.add_cleanup(session.close)
        session.enter_context(mpu_replaced_everywhere())


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line(
        "markers",
        "ranks(world_size, **options): run the test on local ranks; the options are run_ranks'",
    )
    if config.getoption("rank_backend") == "nccl":
        session = contextlib.ExitStack()
        config.add_cleanup(session.close)
        try:
            session.enter_context(nccl_for_gloo())
        except ConfigError as error:
            raise pytest.UsageError(str(error)) from None


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem: pytest.Function) -> bool | None:
    marker = pyfuncitem.get_closest_marker("ranks")
    if marker is None:
        return None
    wanted = inspect.signature(pyfuncitem.obj).parameters
    fixtures = {name: value for name, value in pyfuncitem.funcargs.items() if name in wanted}
    try:
        run_ranks(functools.partial(pyfuncitem.obj, **fixtures), *marker.args, **marker.kwargs)
    except RankError as error:
        # The rank's traceback is the story; the launcher's is not.
        raise pytest.fail.Exception(str(error), pytrace=False) from None
    return True
