"""Gives this process the simulated GPU, for the rest of its life."""

import functools
import importlib
import os

from tests.simulated_gpu import kernels, process_groups, runtime
from tests.simulated_gpu.compiled import native


@functools.cache
def install():
    # The compiler would write kernels for a real GPU. It also looks for one when it is imported.
    os.environ["TORCHDYNAMO_DISABLE"] = os.environ["TORCH_COMPILE_DISABLE"] = "1"
    importlib.import_module("torch._dynamo")
    native().install()
    runtime.install()
    kernels.install()
    process_groups.install()
