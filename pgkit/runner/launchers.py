"""Find this process's place in a launcher's job."""

import os
import re
from collections.abc import Mapping

from pgkit.errors import ConfigError

_FIRST_PORT, _PORTS = 20_000, 10_000


def rank_variables(environment: Mapping[str, str]) -> dict[str, str] | None:
    """What `torchrun` would have set and the environment lacks. `None` if this is not a rank."""
    under_srun = "SLURM_STEP_NUM_TASKS" in environment  # a batch script has SLURM_PROCID too
    if "RANK" in environment and (not under_srun or "TORCHELASTIC_RUN_ID" in environment):
        return {}
    if not under_srun:
        return None
    counts = environment.get("SLURM_STEP_TASKS_PER_NODE", "1")
    tasks = [
        count
        for count, repeats in re.findall(r"(\d+)(?:\(x(\d+)\))?", counts)
        for _ in range(int(repeats or 1))
    ]
    step = int(environment["SLURM_JOB_ID"]) * 16 + int(environment.get("SLURM_STEP_ID", "0"))
    found = {
        "RANK": environment["SLURM_PROCID"],
        "WORLD_SIZE": environment["SLURM_STEP_NUM_TASKS"],
        "LOCAL_RANK": environment["SLURM_LOCALID"],
        "LOCAL_WORLD_SIZE": tasks[int(environment.get("SLURM_NODEID", "0"))],
        "MASTER_ADDR": _first_host(environment["SLURM_STEP_NODELIST"]),
        "MASTER_PORT": str(_FIRST_PORT + step % _PORTS),
    }
    return {name: value for name, value in found.items() if name not in environment}


def _first_host(hosts: str) -> str:
    """'gpu[03-05,09],cpu1' begins with 'gpu03'."""
    return re.sub(r"\[(\d+)[^\]]*\]", r"\1", hosts).partition(",")[0]


def is_one_rank(nproc: int | None) -> bool:
    """Whether to be a rank rather than start some. If so, the environment is made a rank's."""
    missing = rank_variables(os.environ)
    if missing is None:
        return False
    if nproc is None:
        os.environ.update(missing)
        return True
    size = (os.environ | missing).get("WORLD_SIZE", "1")
    if size != "1" or "TORCHELASTIC_RUN_ID" in os.environ:
        raise ConfigError(
            f"--nproc starts ranks of its own, and a launcher has started {size}. Leave it out."
        )
    return False
