import contextlib
import gc
import threading
import time

import psutil
import torch
import torch.distributed as dist
from megatron.core import parallel_state as mpu

from pgkit.upstream.torch.internals import default_store


def members(group):
    """Who really answers on `group`, in its order."""
    answers = [torch.zeros(1, dtype=torch.long) for _ in range(group.size())]
    dist.all_gather(answers, torch.tensor([dist.get_rank()]), group)
    return tuple(map(int, answers))


def init_mpu(layout):
    mpu.initialize_model_parallel(
        tensor_model_parallel_size=layout.tp,
        pipeline_model_parallel_size=layout.pp,
        virtual_pipeline_model_parallel_size=layout.vpp,
        context_parallel_size=layout.cp,
        expert_model_parallel_size=layout.ep,
        expert_tensor_parallel_size=layout.expt_tp,
        order=layout.order,
    )


def other_threads_sleep():
    with contextlib.suppress(psutil.NoSuchProcess, FileNotFoundError):
        others = {each.id for each in psutil.Process().threads()} - {threading.get_native_id()}
        return all(psutil.Process(each).status() == psutil.STATUS_SLEEPING for each in others)
    return False


def resources():
    """Threads, descriptors and store keys, once every rank has come to rest."""
    gc.collect()
    dist.barrier()
    time.sleep(0.05)  # a joined thread stays listed for a moment
    while psutil.LINUX and not other_threads_sleep():  # or until it is given a core
        time.sleep(0.01)
    process = psutil.Process()
    counts = process.num_threads(), process.num_fds(), default_store().num_keys()
    dist.barrier()
    return counts
