"""Run a training script on several ranks, several times, and pay for its imports once.

One rank of `pgkit run` imports the script and forks. Each fork runs it and exits as a rank does.
"""

import atexit
import gc
import json
import os
import runpy
import signal
import subprocess
import sys
from importlib import import_module
from pathlib import Path

from tests.ports import reserved_port

_END_OF_A_RUN = "-- end of a run --"


def run_on_forks(nproc, script, *runs, **variables):
    """What each run printed, and all their errors. A run is a list of the script's arguments."""
    job = json.dumps([nproc, script, runs], default=str)
    own = {"RANK": "0", "CUDA_VISIBLE_DEVICES": "", "GLOO_SOCKET_IFNAME": "lo"}
    done = subprocess.run(
        [sys.executable, "-m", "pgkit", "run", "-m", __name__, job],
        cwd=Path(__file__).parents[2],
        env=os.environ | own | variables,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    return done.stdout.split(_END_OF_A_RUN)[:-1], done.stderr


def _wait_for(ranks):
    while ranks:
        pid, status = os.wait()
        ranks.remove(pid)
        if status:
            for other in ranks:
                os.kill(other, signal.SIGKILL)
            sys.exit(f"A rank ended with {os.waitstatus_to_exitcode(status)}.")


def _main(nproc, script, runs):
    gc.disable()
    runpy.run_path(script)
    import_module("megatron.core.tokenizers.text")  # a training loop imports it late
    gc.freeze()
    atexit.register(gc.unfreeze)  # or triton reports its frozen objects as leaks
    gc.enable()
    sys.stdout.flush()
    os.environ.update(MASTER_ADDR="127.0.0.1", WORLD_SIZE=str(nproc), LOCAL_WORLD_SIZE=str(nproc))
    for words in runs:
        with reserved_port() as port:
            ranks = []
            for rank in map(str, range(nproc)):
                if not (pid := os.fork()):
                    os.environ.update(RANK=rank, LOCAL_RANK=rank, MASTER_PORT=port)
                    sys.argv = [script, *words]
                    runpy.run_path(script, run_name="__main__")
                    return
                ranks.append(pid)
            _wait_for(ranks)
        print(_END_OF_A_RUN, flush=True)


if __name__ == "__main__":
    _main(*json.loads(sys.argv[1]))
