"""Runs the calls that FOLDER/calls.pt lists on four ranks, and writes FOLDER/found.pt."""

import multiprocessing
import sys
from pathlib import Path

import torch

from pgkit.testing import launch, run_ranks

HERE = "tests.engine.on_a_gpu"


def forking(cuda, preloaded):
    context = multiprocessing.get_context("forkserver")
    first = [f"{HERE}.preload", "tests.simulated_gpu.preload", f"{HERE}.ranks"]
    context.set_forkserver_preload([*first, *preloaded])
    return context


def call_each(folder):
    from tests.engine.on_a_gpu import ranks  # the launcher itself is spared Megatron's import

    calls = torch.load(folder / "calls.pt", weights_only=False)
    return {key: getattr(ranks, name)(*args) for key, (name, *args) in calls.items()}


if __name__ == "__main__":
    folder, launch.process_context = Path(sys.argv[1]), forking
    torch.save(run_ranks(call_each, 4, folder, backend="nccl", timeout=900)[0], folder / "found.pt")
