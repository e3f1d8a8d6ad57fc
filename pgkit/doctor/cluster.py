"""One rank's part in `pgkit doctor`: a roll call, then the groups, then each role."""

import functools
import math
import os
import socket
import time
from collections.abc import Callable
from datetime import timedelta

import attrs
import torch
import torch.distributed as dist

from pgkit.arguments import Json
from pgkit.doctor import probes, verdicts
from pgkit.doctor.installation import check_installation, described, local_report, new_report
from pgkit.doctor.meeting import Meetings, RankEnvironment, within
from pgkit.errors import ConfigError, LayoutError, PgkitError
from pgkit.layout import Layout
from pgkit.layout.drawing.nodes import TENSOR_ROLES
from pgkit.layout.roles import ROLES, feature_roles, split_role
from pgkit.testing import run_ranks


@attrs.frozen
class DoctorOptions:
    """What the command line asks of a rank."""

    layout_flags: Json
    backend: str | None
    timeout: float
    megabytes: float

    def layout(self, world_size: int) -> Layout:
        if (asked := self.layout_flags.get("world_size", world_size)) != world_size:
            raise LayoutError(
                f"--world-size is {asked}, but the job has {world_size} ranks. "
                f"Start {asked} ranks, or leave the flag out."
            )
        return Layout.from_dict(self.layout_flags | {"world_size": world_size})


def check_cluster(options: DoctorOptions, show: Callable[[Json, bool], None] | None = None) -> Json:
    """Take part, and return the report. `show(report, whole)` is called while all ranks still run.

    One rank shows the whole report. On other hosts, one rank shows its problems.
    """
    env = RankEnvironment.from_environment(os.environ)
    check = _ClusterCheck(options, env)
    report = check.run()
    if show and (check.reporter == env.rank or not env.local_rank):
        show(report, check.reporter == env.rank)
    check.leave()
    return report


def check_local_ranks(options: DoctorOptions, count: int) -> Json:
    """Start `count` ranks on this machine, and return their report."""
    options.layout(count)  # refuse bad flags before starting anything
    backend = options.backend or ("nccl" if torch.cuda.device_count() >= count else "gloo")
    call = (check_cluster, count, attrs.evolve(options, backend=backend))
    report: Json = run_ranks(*call, timeout=math.inf, backend=None, cuda=backend == "nccl")[0]
    return report


class _ClusterCheck:
    def __init__(self, options: DoctorOptions, env: RankEnvironment) -> None:
        self._options, self._env, self._host = options, env, socket.gethostname()
        self._backend = options.backend or ("nccl" if torch.cuda.is_available() else "gloo")
        self._device = torch.device("cpu")
        self._figures: dict[dist.ProcessGroup, Json] = {}
        self._present = 0
        self.reporter = env.rank
        self._installation = check_installation()
        self._report = new_report(self._installation, self._backend)

    def run(self) -> Json:
        try:
            self._meetings = Meetings(self._env, self._options.timeout)
            self._report["ok"] = (
                self._roll_call()
                and self._create_groups()
                and all(map(self._check_role, (*ROLES, *feature_roles(self._layout))))
            )
        except (dist.DistError, TimeoutError) as error:
            broken = local_report(self._installation, self._backend)["problems"]
            self._report["problems"] += [*broken, self._no_store(error)]
            self.reporter, self._present = self._env.rank, 0
        return self._report

    def leave(self) -> None:
        if self._report["ok"]:  # after a failure, closing might wait for a lost rank
            self._figures.clear()
            self._groups.close()
            dist.destroy_process_group()
        if self._present:
            self._meetings.part(self._present)

    def _roll_call(self) -> bool:
        note: Json = {"versions": self._installation.versions, "broken": self._installation.broken}
        try:
            self._layout = self._options.layout(self._env.world_size)
            self._choose_device()
        except PgkitError as error:
            note["error"] = described(error)  # posted, so that the others do not wait for us
        else:
            self._report["layout"] = self._layout.to_dict()
            sizes = attrs.asdict(self._layout, filter=attrs.filters.exclude("world_size", "ranks"))
            shared = {"backend": self._backend, "megabytes": self._options.megabytes}
            note["settings"] = sizes | shared
        judge = functools.partial(verdicts.judge_roll_call, timeout=self._options.timeout)
        verdict = self._meet("roll call", note, judge, time.monotonic() + self._options.timeout)
        self._report |= {key: verdict[key] for key in ("hosts", "versions") if key in verdict}
        return not verdict["problems"]

    def _choose_device(self) -> None:
        if self._backend != "nccl":
            return
        count, index = torch.cuda.device_count(), self._env.local_rank
        if not count:
            raise ConfigError("NCCL needs a GPU, and torch sees none. Try --backend gloo.")
        if index is None or count == 1:  # a scheduler may show each rank only its own GPU
            index = self._env.rank % count
        if index >= count:
            raise ConfigError(f"torch sees {count} GPUs. Start at most that many ranks on a host.")
        self._device = torch.device("cuda", index)

    def _create_groups(self) -> bool:
        # Not at the top: a rank that cannot import Megatron must come to the roll call to say so.
        from pgkit.collections import ProcessGroupCollection
        from pgkit.collections.backends import gpu_to_bind

        def create() -> Json:
            # The step's own limit must come first: at its timeout NCCL ends the process.
            patience = timedelta(seconds=3 * self._options.timeout + 60)
            dist.init_process_group(
                self._backend,
                store=self._meetings.store_for_groups(),
                rank=self._env.rank,
                world_size=self._env.world_size,
                timeout=patience,
                device_id=gpu_to_bind(self._backend),
            )
            self._groups = ProcessGroupCollection.create(self._layout, timeout=patience)
            return {}

        judge = functools.partial(verdicts.judge_step, doing="creating the groups")
        return not self._step("groups", create, judge)["problems"]

    def _check_role(self, role: str) -> bool:
        def check() -> Json:
            expected = self._layout.group_of(role, self._env.rank)
            if expected is None:
                return {}
            name, key = split_role(role)
            group = getattr(self._groups, name) if key is None else getattr(self._groups, name)[key]
            probes.check_members(group, expected, self._device)
            if len(expected) > 1 and group not in self._figures:  # roles share communicators
                size = int(self._options.megabytes * 1e6)
                self._figures[group] = probes.measure(group, self._device, size)
            return {"group": expected[0], **self._figures.get(group, {})}

        verdict = self._step(role, check, functools.partial(verdicts.judge_role, role=role))
        if verdict["problems"]:
            return False
        found = self._report["roles"][role] = verdict["role"]
        if role in TENSOR_ROLES and found["hosts"] > 1:
            self._report["warnings"].append(
                f"{role} groups span up to {found['hosts']} hosts, "
                "so every layer waits for the network."
            )
        return True

    def _step(
        self, topic: str, work: Callable[[], Json], judge: Callable[[list[Json]], Json]
    ) -> Json:
        def on_own_device() -> Json:
            if self._device.type == "cuda":
                torch.cuda.set_device(self._device)  # it holds for one thread
            return work()

        timeout = self._options.timeout
        # A rank that is only stuck gives up at `timeout`, and must still have time to say so.
        deadline = time.monotonic() + timeout + min(timeout, 5)
        try:
            note = within(timeout, on_own_device)
        except Exception as error:
            note = {"error": described(error)}
        return self._meet(topic, note, judge, deadline)

    def _meet(
        self, topic: str, note: Json, judge: Callable[[list[Json]], Json], deadline: float
    ) -> Json:
        rank = self._env.rank
        verdict = self._meetings.meet(topic, note | {"host": self._host}, judge, deadline)
        if verdict is None:
            message = (
                f"Rank {rank} came after the others had gone on without it. Check its RANK and "
                "WORLD_SIZE, or give a longer --timeout."
            )
            late = {"kind": "late", "ranks": [rank], "message": message}
            verdict = {"problems": [late], "present": 0, "reporter": rank}
        self._report["problems"] += verdict["problems"]
        self.reporter, self._present = verdict["reporter"], verdict["present"]
        return verdict

    def _no_store(self, error: Exception) -> Json:
        env = self._env
        where, ranks = f"{env.address}:{env.port}", [] if env.agent_hosts_store else [0]
        if env.hosts_store:
            what = f"Rank 0 cannot serve the store at {where}. Check MASTER_ADDR and MASTER_PORT."
        else:
            what = (
                f"{'Rank 0' if ranks else 'torchrun'} does not answer at {where}: it is not "
                f"running, or rank {env.rank} on {self._host} cannot reach it."
            )
        return {"kind": "unreachable", "ranks": ranks, "message": f"{what} ({described(error)})"}
