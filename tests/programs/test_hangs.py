"""The watch on real gloo ranks. They fork from a warm process, and their watch ticks quickly."""

import atexit
import dataclasses
import functools
import inspect
import json
import logging.handlers
import multiprocessing
import os
import queue
import signal
import subprocess
import sys
import threading
import time
import traceback
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import psutil
import pytest
import torch
import torch.distributed as dist
import tqdm
from megatron.core import parallel_state, tensor_parallel
from megatron.core.process_groups_config import ProcessGroupCollection as MegatronsCollection

from pgkit import Layout, ProcessGroupCollection, replace_mpu
from pgkit.collections.collective import Collective
from pgkit.runner import reach, stacks, watch
from pgkit.runner.folder import VARIABLE, RunFolder
from pgkit.runner.hangs import Blocked, Hang, Note, Wait, find_hang
from pgkit.runner.local import launch
from pgkit.testing import run_ranks
from tests.programs.test_run import RUN, finish, start

TICK = 0.05
LONG = 20 * TICK  # about four times what a verdict takes
slow = pytest.mark.slow


def one():
    return torch.ones(1)


def watch_quickly(folder):
    def end_the_run(self, hang):
        self.folder.write("hang", hang)
        for pid in sorted(self.folder.by_rank("pid").values(), key=os.getpid().__eq__):
            if psutil.pid_exists(pid):
                os.kill(pid, signal.SIGKILL)

    os.environ[VARIABLE] = str(folder)
    watch._TICK_SECONDS, watch._Watch._end_the_run = TICK, end_the_run
    watch._BUSY = float("inf")  # the proof alone must be enough
    watch._LINGER_SECONDS = 100
    is_bystander = stacks.is_bystander
    stacks.is_bystander = lambda stack: False if is_the_harness(stack) else is_bystander(stack)
    is_parked = stacks.is_parked
    stacks.is_parked = lambda stack: is_the_harness(stack) or is_parked(stack)
    is_harmless = reach.is_harmless
    reach.is_harmless = lambda stack: is_the_harness(stack) or is_harmless(stack)


def is_the_harness(stack):
    return any(frame.f_code.co_name == "_end_with_caller" for frame, _ in stack)


def play(program, folder, exits):
    watch_quickly(folder)
    atexit._clear()
    with watch.watched():
        dist.init_process_group("gloo")
        # A rank that left at once would fail one that is still connecting.
        store = dist.group.WORLD.get_group_store()
        store.set(f"connected {dist.get_rank()}", "")
        store.wait([f"connected {rank}" for rank in range(dist.get_world_size())])
        program(dist.get_rank())
    if exits:
        atexit._run_exitfuncs()
        os._exit(0)
    return True


def hang_of(program, size, folder):
    run_ranks(play, size, program, folder, True, backend=None, expendable=range(size))
    hang = Hang.from_json(RunFolder(folder).read("hang"))
    # Each line that waits names itself in a comment.
    source = inspect.getsource(sys.modules[__name__]).splitlines()
    lines = {}
    for wait in hang.waits:
        file, _, line = wait.line.rpartition(":")
        assert file.endswith("test_hangs.py")
        lines[source[int(line) - 1].partition("# ")[2]] = wait
    return hang, lines


def summary(lines):
    return {name: (wait.ranks, wait.call, wait.missing) for name, wait in lines.items()}


def tp_against_dp(rank):
    groups = ProcessGroupCollection.create(Layout(tp=2, world_size=4))
    if rank in (0, 3):
        dist.all_reduce(one(), group=groups.tp)  # tp
    else:
        dist.all_gather_object([0, 0], rank, group=groups.dp_cp)  # dp


def test_a_cycle_over_four_groups_is_named_by_role_and_line(tmp_path):
    hang, lines = hang_of(tp_against_dp, 4, tmp_path)
    assert [(w.ranks, w.call, w.members, w.missing) for w in hang.waits] == [
        ([0], "all_reduce", [0, 1], [1]),
        ([1], "all_gather_object", [1, 3], [3]),
        ([2], "all_gather_object", [0, 2], [0]),
        ([3], "all_reduce", [2, 3], [2]),
    ]
    assert lines["tp"].roles[0] == "tp"
    assert "dp_cp" in lines["dp"].roles
    assert "Rank 0 waits in all_reduce on the tp" in str(hang)
    assert json.loads(json.dumps(dataclasses.asdict(hang)))["waits"][0]["missing"] == [1]


def two_kinds(rank):
    if rank:
        dist.barrier()  # barrier
    else:
        dist.all_reduce(one(), async_op=True).wait()  # wait


def two_roots(rank):
    dist.broadcast(one(), 1 - rank)  # both


def both_send(rank):
    dist.send(one(), 1 - rank)  # both


def other_tags(rank):
    operation = dist.P2POp(dist.irecv if rank else dist.isend, one(), 1 - rank, tag=rank)
    for work in dist.batch_isend_irecv([operation]):
        if rank:
            work.wait()  # receives
        work.wait()  # sends


def any_source(rank):
    if rank:
        dist.recv(one())  # any
    dist.barrier()  # barrier


def groups_in_other_orders(rank):
    if rank:
        dist.new_group([1])
    dist.new_group([0, 1])  # both


def a_vote_against_a_collective(rank):
    groups = ProcessGroupCollection.create(Layout(tp=2))
    Collective.of(groups).maxima("begin", tuple)
    if rank:
        Collective.of(groups).maxima("step", tuple)  # vote
    dist.all_reduce(one(), group=groups.tp)  # tp


def create_against_a_collective(rank):
    if rank:
        ProcessGroupCollection.create(Layout(tp=2))  # create
    dist.barrier()  # barrier


def at_exit(rank):
    def wait_for_all():
        dist.barrier()  # exit

    if rank:
        return atexit.register(wait_for_all)
    return dist.recv(one(), 1)  # recv


def in_a_thread(rank):
    def receive():
        dist.recv(one(), 0)  # thread

    threading.Thread(target=queue.Queue().get, daemon=True).start()
    if rank:
        ThreadPoolExecutor(2).submit(receive).result()
    dist.barrier()  # barrier


def beside_a_data_loader(rank):
    batches = iter(torch.utils.data.DataLoader(range(99), num_workers=1))
    next(batches)
    two_kinds(rank)


class Pulse(threading.Thread):
    def __init__(self, then=print):
        super().__init__(daemon=True)
        self.then, self.over, self.progress = then, threading.Event(), {"loss": one()}

    def run(self):
        while not self.over.wait(TICK):
            self.beat()

    def beat(self):
        if psutil.cpu_count() < 0:
            self.then(f"{dist.get_rank()} {self.progress['loss'].item()}")


def heartbeat():
    while True:
        logging.getLogger("heartbeat").debug("alive at %s", time.time())
        time.sleep(TICK)


def beside_heartbeats_and_logging(rank):
    threading.Thread(target=heartbeat, daemon=True).start()
    Pulse().start()
    threading.Timer(900, os.abort).start()
    ThreadPoolExecutor(1).submit(time.sleep, 0)
    for records in (
        queue.Queue(),
        queue.SimpleQueue(),
        multiprocessing.get_context("fork").Queue(),
    ):
        logging.handlers.QueueListener(records, logging.NullHandler()).start()
    with tqdm.tqdm(total=1):
        beside_a_data_loader(rank)


def send_by_name():
    from torch.distributed import send

    send(one(), 1)


def sleep_and(work):
    time.sleep(900)
    work.pop()()


def which_sleepers_are_harmless():
    threads = [
        Pulse(),
        Pulse(then=dist.barrier),
        threading.Timer(900, lambda: torch.distributed.all_reduce(one())),
        threading.Timer(900, send_by_name),
        threading.Timer(900, torch.nn.Identity()),
        threading.Timer(900, one().backward),
        threading.Timer(900, lambda: parallel_state.initialize_model_parallel()),
        threading.Thread(target=sleep_and, args=([functools.partial(two_kinds, 0)],)),
    ]
    for thread in threads:
        thread.daemon = True
        thread.start()
    tops = [sys._current_frames()[thread.ident] for thread in threads]
    return [reach.is_harmless(list(traceback.walk_stack(top))) for top in tops]


def test_a_sleeping_thread_that_may_yet_make_a_call_is_not_harmless():
    assert run_ranks(which_sleepers_are_harmless, 1, backend=None) == [[True] + [False] * 7]


KINDS = {"wait": ([0], "wait() for all_reduce", [1]), "barrier": ([1], "barrier", [0])}
BARRIER = {"barrier": ([0], "barrier", [1])}
HANGS = {
    two_kinds: KINDS,
    two_roots: {"both": ([1], "broadcast with root 0", [0])},
    both_send: {"both": ([1], "send to rank 0", [0])},
    other_tags: {
        "sends": ([0], "wait() for send to rank 1", [1]),
        "receives": ([1], "wait() for recv from rank 0 with tag 1", [0]),
    },
    any_source: BARRIER | {"any": ([1], "recv from any rank", [0])},
    groups_in_other_orders: {"both": ([1], "new_group", [0])},
    a_vote_against_a_collective: {"tp": ([0], "all_reduce", [1]), "vote": ([1], "all_reduce", [0])},
    create_against_a_collective: BARRIER | {"create": ([1], "the meeting that makes groups", [0])},
    at_exit: {"recv": ([0], "recv from rank 1", [1]), "exit": ([1], "barrier", [0])},
    in_a_thread: BARRIER | {"thread": ([1], "recv from rank 0", [0])},
    beside_heartbeats_and_logging: KINDS,
}


@pytest.mark.newest
@pytest.mark.parametrize("program", HANGS, ids=lambda program: program.__name__)
def test_each_kind_of_wait_is_found(program, tmp_path):
    hang, lines = hang_of(program, 2, tmp_path)
    assert summary(lines) == HANGS[program]
    assert len(hang.waits) == 2


def backward_on_one_rank(rank):
    with replace_mpu():
        parallel_state.initialize_model_parallel(2)
        output = tensor_parallel.copy_to_tensor_model_parallel_region(one().requires_grad_())
        if rank:
            output.backward()  # backward
        own = MegatronsCollection(cp=dist.group.WORLD)
        dist.barrier(own.cp)  # barrier


def test_a_wait_in_megatrons_backward_pass(tmp_path):
    _, lines = hang_of(backward_on_one_rank, 2, tmp_path)
    assert (lines["backward"].in_backward, lines["barrier"].in_backward) == (True, False)
    assert lines["backward"].inside == "megatron.core.tensor_parallel.mappings._reduce"
    assert (lines["backward"].roles[0], lines["barrier"].roles) == ("tp", ["world", "cp"])


def leaves_before_a_collective(rank):
    if rank:
        dist.all_reduce(one())  # waits


def leaves_before_a_group(rank):
    if rank:
        dist.new_group([0, 1])  # waits
    os._exit(0)


@pytest.mark.parametrize(
    ("program", "how"),
    [
        (leaves_before_a_collective, "reached the end of the program"),
        (leaves_before_a_group, "exited"),
    ],
)
def test_a_rank_that_has_left_is_named(program, how, tmp_path):
    hang, lines = hang_of(program, 2, tmp_path)
    assert (lines["waits"].missing, hang.ended) == ([0], {0: how})


def slow_in_every_way(rank):
    pair, other = dist.new_group([0, 1]), dist.new_group([1, 2])

    def late(function, *args):
        time.sleep(LONG)
        function(*args)

    # A chain: 2 waits for 1, which waits for 0, which sleeps.
    if rank == 0:
        late(dist.barrier, pair)
    else:
        if rank == 1:
            dist.barrier(pair)
        dist.barrier(other)
    # A cycle that a timer's thread breaks.
    if rank == 0:
        threading.Timer(LONG, dist.send, (one(), 1)).start()
    elif rank == 1:
        dist.recv(one(), 0)
    dist.barrier()
    # A rank that is frozen in a call that the others then join.
    if rank == 0:
        waker = (
            f"sleep {TICK * 5}; kill -STOP {os.getpid()}; sleep {LONG}; kill -CONT {os.getpid()}"
        )
        subprocess.Popen(waker, shell=True)
    else:
        time.sleep(LONG / 2)
    dist.all_reduce(one())
    # A long transfer, and a group that one rank is late to make.
    dist.all_reduce(torch.ones(2**25))
    time.sleep(LONG * (rank == 2))
    ProcessGroupCollection.create(Layout(world_size=3)).close()
    # A cycle that the program leaves by a timeout.
    with pytest.raises(RuntimeError):
        dist.irecv(one(), (rank + 1) % 3).wait(timedelta(seconds=LONG))


@slow
def test_slow_ranks_are_no_hang(tmp_path):
    assert run_ranks(play, 3, slow_in_every_way, tmp_path, False, backend=None) == [True] * 3
    assert not (tmp_path / "hang").exists()


def in_call(kind, members, number=1):
    blocked = Blocked("g", kind, "", number, Wait(kind, members))
    return Note(blocked=[blocked], counts={"g": {"": number}}, recent={"g": [kind]})


def test_a_call_that_all_have_begun_or_that_lacks_a_running_rank_is_no_hang():
    reducing, waiting = in_call("all_reduce", [0, 1, 2]), in_call("barrier", [0, 1, 2])
    assert not find_hang({0: reducing, 1: reducing, 2: reducing})
    assert not find_hang({0: reducing, 1: waiting})
    gone = dataclasses.replace(reducing, blocked=[], ended="exited")
    assert not find_hang({0: reducing, 1: reducing, 2: gone})
    hang = find_hang({0: reducing, 1: reducing, 2: waiting})
    assert [(wait.ranks, wait.missing) for wait in hang.waits] == [([0, 1], [2]), ([2], [0, 1])]


HANGING = """
import os, subprocess, torch, torch.distributed as dist
dist.init_process_group("nccl")
print(subprocess.Popen(["sleep", "900"], start_new_session=dist.get_rank() == 0).pid)
if dist.get_rank():
    dist.all_reduce(torch.ones(1).cuda())
dist.barrier()
"""


def are_gone(pids):
    def is_gone(pid):
        try:
            return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    return any(all(map(is_gone, pids)) or time.sleep(0.1) for _ in range(300))


@slow
def test_pgkit_run_says_where_the_ranks_hang_and_ends_their_children(tmp_path):
    (script := tmp_path / "script.py").write_text(HANGING)
    out, err = finish(start(*RUN, "--nproc", "2", script), status=1)
    assert err.endswith(
        "pgkit: The ranks hang: none of these calls can ever finish.\n"
        f"  Rank 0 waits in barrier on the world group (ranks 0-1), at {script}:7. "
        "Missing: rank 1.\n"
        f"  Rank 1 waits in all_reduce on the world group (ranks 0-1), at {script}:6. "
        "Missing: rank 0.\n"
    )
    assert "Traceback" not in err
    assert are_gone(list(map(int, out.split())))


ENTRY = """
import os, pathlib, subprocess, sys, time
from pgkit.runner.watch import watched
with watched():
    print(os.environ["WORD"], subprocess.Popen(["sleep", "900"]).pid)
    if sys.argv[1] == "fail" and os.environ["RANK"] == "1":
        raise ValueError("no good")
    time.sleep(900)
"""


@slow
def test_a_launch_gives_its_log_its_first_failure_and_an_end_on_request(tmp_path):
    (tmp_path / "entry.py").write_text(ENTRY)
    path = os.pathsep.join([str(tmp_path), *sys.path])
    given, before = {"environment": {"WORD": "child", "PYTHONPATH": path}}, dict(os.environ)
    failed = launch(2, "entry", ["fail"], log=(log := tmp_path / "log"), **given)
    assert failed.statuses == {0: -signal.SIGTERM, 1: 1}
    assert (failed.failure.rank, failed.failure.error) == (1, "ValueError: no good")
    assert 'entry.py", line 7' in failed.failure.traceback
    log.write_text("")
    stopped = launch(1, "entry", ["go"], log=log, until=lambda: "\n" in log.read_text(), **given)
    assert (stopped.stopped, stopped.failure, stopped.hang) == (True, None, None)
    assert are_gone([int(log.read_text().split()[1])])
    assert os.environ == before
