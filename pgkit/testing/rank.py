"""What runs in each rank's process."""

import contextlib
import faulthandler
import multiprocessing
import os
import pickle
import signal
import sys
import threading
import traceback
from multiprocessing.connection import Connection

import torch
import torch.distributed as dist

from pgkit.collections import replace_mpu
from pgkit.testing.gpus import NCCL_FOR_GLOO
from pgkit.upstream.torch.internals import replace_gloo_in_new_worlds
from pgkit.upstream.torch.pickling import dumps


def serve(
    call: bytes,
    environment: dict[str, str],
    backend: str | None,
    moved: bool,
    replaces_mpu: bool,
    stack_file: str,
    pipe: Connection,
) -> None:
    """Join the world, make the call, report, and wait to be ended.

    A `moved` call was written for gloo, and runs on NCCL.
    """
    os.setsid()  # so that the processes this rank starts can be ended with it
    if sys.platform == "linux":
        # With more ranks than cores, gloo's threads preempt each other at every message.
        with contextlib.suppress(OSError):  # a sandbox may forbid it
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    os.environ.clear()
    os.environ.update(environment)
    orphaned = threading.Thread(target=_end_with_caller, daemon=True)
    orphaned.start()
    with open(stack_file, "w") as stacks, contextlib.ExitStack() as for_the_call:
        faulthandler.register(signal.SIGUSR1, stacks)
        try:
            if moved or "nccl" in str(backend).lower():
                torch.cuda.set_device(int(environment["LOCAL_RANK"]))
            if moved:
                _stand_in_for_gloo()
            if replaces_mpu:
                for_the_call.enter_context(replace_mpu())
            function, args = pickle.loads(call)
            torch.set_num_threads(1)
            if backend:
                _join_world(backend)
            report = dumps((True, function(*args)), "cpu" if moved else None)
        except BaseException:
            report = dumps((False, traceback.format_exc()))
        sys.stdout.flush()
        sys.stderr.flush()
        pipe.send_bytes(report)
        # Leaving would break peers' sockets, and their errors would hide the first one.
        orphaned.join()


def _stand_in_for_gloo() -> None:
    replace_gloo_in_new_worlds(NCCL_FOR_GLOO)
    # Two runs on a CPU give equal bits, and tests count on it.
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    torch.use_deterministic_algorithms(True, warn_only=True)


def _join_world(backend: str) -> None:
    rank, world_size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    store = dist.TCPStore(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]))
    dist.init_process_group(backend, store=store, rank=rank, world_size=world_size)


def _end_with_caller() -> None:
    if caller := multiprocessing.parent_process():
        caller.join()
        os.killpg(0, signal.SIGKILL)
