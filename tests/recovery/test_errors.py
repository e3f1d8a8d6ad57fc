"""What cannot be recovered from ends in a clear error on every rank."""

import functools
import os
import signal
import socket
import threading
import time

import pytest
import torch
import torch.distributed as dist

from pgkit import ConfigError, GroupError, Layout, LayoutError, ProcessGroupCollection
from pgkit.collections.failures import is_from_waiting
from pgkit.recovery import (
    EvictedError,
    RankLostError,
    RecoveryError,
    ResilientTrainer,
    StoreLostError,
)
from pgkit.testing import run_ranks
from pgkit.upstream.torch.aborting import abort_groups, live_groups
from tests import models
from tests.recovery import faults


def build(groups):
    return faults.build(groups)[:3]


def batches(step):
    return models.global_batch(step, faults.SHAPES)


def striking(rank, at_step, strike):
    def struck_batches(step):
        if (dist.get_rank(), step) == (rank, at_step):
            strike()
        return batches(step)

    return struck_batches


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def freeze():
    os.kill(os.getpid(), signal.SIGSTOP)


def assert_trains_to_the_end(trainer, expected):
    losses = {}
    trainer.train(batches, faults.STEPS, after_step=lambda step, r: losses.update({step: r.loss}))
    assert trainer.iteration == faults.STEPS
    if trainer.groups:
        assert losses[faults.STEPS - 1] == pytest.approx(expected[-1], abs=1e-5)


@pytest.fixture
def expected():
    return faults.losses_without_faults()


@pytest.mark.newest
@pytest.mark.ranks(3)
def test_a_bug_is_raised_on_every_rank_and_the_state_is_kept(expected):
    def bug(*arguments):
        if dist.get_rank() == 1:
            raise KeyError("typo")

    def bad_loss(values, microbatch):
        bug()
        return -values

    with ResilientTrainer(Layout(2, pp=2), build, spares=[2]) as trainer:
        trainer.train(batches, 1)
        for source, options in [
            (striking(1, 1, bug), {}),
            (batches, {"loss_fn": bad_loss}),
            (batches, {"after_step": bug}),
        ]:
            kinds = KeyError if dist.get_rank() == 1 else (RecoveryError, ConfigError)
            with pytest.raises(kinds, match="typo"):
                trainer.train(source, 3, **options)
        assert_trains_to_the_end(trainer, expected)
        assert {each.source for each in trainer.recoveries} <= {"replicas"}


@pytest.mark.ranks(2)
def test_a_bug_is_not_retried_though_it_looks_like_a_lost_rank():
    closed = ProcessGroupCollection.create(Layout(2))
    closed.close()
    calls = []

    def fail(error):
        raise error

    def after_step(mistake, step, result):
        calls.append(step)
        if dist.get_rank() == 1:
            mistake()

    with ResilientTrainer(Layout(2), build) as trainer:
        for kind, message, mistake in [
            (GroupError, "closed", lambda: closed.tp),
            (GroupError, "no tp group", lambda: ProcessGroupCollection().tp),
            (GroupError, "cannot be changed", lambda: setattr(trainer.groups, "tp", None)),
            (OSError, "gloo/data", lambda: open("runs/gloo/data").close()),
            (RuntimeError, "gloo/data", lambda: fail(RuntimeError("no runs/gloo/data"))),
            (ValueError, "NCCL error", lambda: fail(ValueError("no 'NCCL error' in the log"))),
            (dist.DistError, "Usage", lambda: fail(dist.DistBackendError("ncclInvalidUsage"))),
        ]:
            calls.clear()
            with pytest.raises(kind if dist.get_rank() == 1 else RecoveryError, match=message):
                trainer.train(batches, 1, after_step=functools.partial(after_step, mistake))
            assert calls == [0], message


@pytest.mark.ranks(3, expendable=[2])
@pytest.mark.parametrize("callback", ["on_rank_lost", "fits"])
def test_a_bug_that_a_loss_brings_out_is_raised_on_every_survivor(callback, expected):
    def bug(argument):
        if dist.get_rank() == 1:
            raise KeyError("typo") from (argument if callback == "on_rank_lost" else None)
        return True

    given = {"fits": None, "on_rank_lost": None, callback: bug}
    with ResilientTrainer(Layout(3), build, fits=given["fits"]) as trainer:
        with pytest.raises(KeyError if dist.get_rank() == 1 else RecoveryError, match="typo"):
            trainer.train(striking(2, 1, die), 3, on_rank_lost=given["on_rank_lost"])
        if callback == "on_rank_lost":
            assert_trains_to_the_end(trainer, expected)
            assert trainer.layout == Layout(2)


@pytest.mark.parametrize(
    "message",
    [
        "NCCL AllReduce failed: remote process exited or there was a network error",
        "NCCL Recv failed in batch operation",
        "NCCL operation timed out",
        "NCCL communicator was aborted after a previous error",
    ],
)
def test_the_errors_of_nccl2_come_from_waiting(message):
    assert is_from_waiting(RuntimeError(message))


@pytest.mark.ranks(2)
def test_a_member_that_does_not_come_is_no_bug():
    if dist.get_rank() == 0:
        with pytest.raises(GroupError, match="did not join") as caught:
            ProcessGroupCollection.create(Layout(2), timeout=0.1)
        assert is_from_waiting(caught.value)


@pytest.mark.ranks(2)
def test_a_bug_in_build_ends_the_wait_of_the_others():
    def bad_build(groups):
        return build(groups) if dist.get_rank() == 0 else None

    with ResilientTrainer(Layout(2), bad_build) as trainer:
        kind = RecoveryError if dist.get_rank() == 0 else ConfigError
        with pytest.raises(kind, match=r"build returned a NoneType. Return \(model, optimizer\)"):
            trainer.train(batches, 1)


@pytest.mark.ranks(2, expendable=[1])
def test_on_loss_can_raise_the_typed_error_and_train_then_recovers(expected):
    def stop(error):
        raise error

    with ResilientTrainer(Layout(2), build) as trainer:
        with pytest.raises(RankLostError, match="Lost rank 1") as caught:
            trainer.train(striking(1, 2, die), faults.STEPS, on_rank_lost=stop)
        assert caught.value.ranks == (1,)
        assert_trains_to_the_end(trainer, expected)


@pytest.mark.ranks(2, expendable=[0])
def test_too_few_ranks_for_any_layout():
    with ResilientTrainer(Layout(2, tp=2), build, fits=lambda layout: layout.tp > 1) as trainer:
        for _ in range(2):
            with pytest.raises(RankLostError, match=r"Lost rank 0, which leaves rank 1.*no layout"):
                trainer.train(striking(0, 1, die), 3)


@pytest.mark.slow
@pytest.mark.ranks(2)
def test_a_rank_whose_code_hangs_is_evicted_though_its_process_lives(tmp_path, expected):
    def hang():
        while not (tmp_path / "done").exists():
            time.sleep(0.05)

    faults.warm_up()
    with ResilientTrainer(Layout(2), build, timeout=5) as trainer:
        if dist.get_rank() == 1:
            with pytest.raises(EvictedError, match="ranks 0 went on without it"):
                trainer.train(striking(1, 1, hang), faults.STEPS)
        else:
            assert_trains_to_the_end(trainer, expected)
            (tmp_path / "done").touch()


@pytest.mark.ranks(2)
def test_collectives_that_fail_again_and_again_end_the_run():
    def fail():
        raise dist.DistBackendError("link down")

    with (
        ResilientTrainer(Layout(2), build) as trainer,
        pytest.raises(RecoveryError, match=r"3 times in a row, though none was lost"),
    ):
        trainer.train(striking(0, 1, fail), 3)


def lose_the_host(strike):
    """Rank 0 hosts the store, as it does under Slurm with torch's defaults."""
    rank = int(os.environ["RANK"])
    launcher = dist.TCPStore(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]))
    if rank == 0:
        listener = socket.create_server(("127.0.0.1", 0))
        port = listener.getsockname()[1]
        store = dist.TCPStore(
            "127.0.0.1", port, 2, True, wait_for_workers=False, master_listen_fd=listener.detach()
        )
        launcher.set("port", str(port))
    else:
        store = dist.TCPStore("127.0.0.1", int(launcher.get("port")))
    dist.init_process_group("gloo", store=store, rank=rank, world_size=2)
    faults.warm_up()
    with ResilientTrainer(Layout(2), build, timeout=5 if strike is freeze else 60) as trainer:
        with pytest.raises(StoreLostError, match="resumes from its last checkpoint"):
            trainer.train(striking(0, 0, strike), 3)
        return True


@pytest.mark.slow
@pytest.mark.parametrize("strike", [die, freeze])
def test_the_loss_of_the_stores_host_is_an_error_and_no_hang(strike):
    assert run_ranks(lose_the_host, 2, strike, backend=None, expendable=[0]) == [None, True]


def settings_when_the_default_group_is_made():
    with pytest.raises((RuntimeError, ValueError), match="NCCL"):  # these ranks have no GPU
        ResilientTrainer(Layout(1), build, backend="nccl")
    names = ("ASYNC_ERROR_HANDLING", "DUMP_ON_TIMEOUT", "WAIT_TIMEOUT_DUMP_MILSEC")
    return [os.environ.get(f"TORCH_NCCL_{name}") for name in names]


def test_nccl_is_told_to_spare_the_process_before_its_first_group_is_made():
    assert run_ranks(settings_when_the_default_group_is_made, 1, backend=None) == [["2", "0", "0"]]


@pytest.mark.ranks(2)
def test_keys_that_an_earlier_attempt_left_do_no_harm():
    store, rank = dist.distributed_c10d._get_default_store(), dist.get_rank()
    store.set(f"pgkit/request/{rank}", '{"id": "old", "members": [[0, 1]], "terms": {}}')
    store.set("pgkit/recovery/1", "greeting")
    store.set("pgkit/recovery/greeting", '["old"]')
    store.set("pgkit/recovery/old/1", "")
    store.set("pgkit/recovery/old/complete", "")
    dist.barrier()
    time.sleep(0.3 * rank)  # so that rank 0 meets the old keys first
    with ResilientTrainer(Layout(2), build) as trainer:
        trainer.train(batches, 1)
    assert trainer.iteration == 1


@pytest.mark.ranks(2)
def test_a_second_trainer_resumes_and_closing_leaves_nothing_running(tmp_path, expected):
    threads, groups = threading.active_count(), live_groups()
    with ResilientTrainer(
        Layout(2, tp=2), build, tmp_path, save_every="1", keep=1, timeout="60"
    ) as trainer:
        trainer.train(batches, "3")
    assert [path.name for path in tmp_path.glob("iter_*")] == ["iter_0000003"]
    trainer.close()
    assert (threading.active_count(), live_groups()) == (threads, groups)
    with pytest.raises(GroupError, match="closed"):
        trainer.train(batches, 4)
    with ResilientTrainer(Layout(2), build, tmp_path) as trainer:
        trainer.train(batches, 0)
        assert trainer.iteration == 3
        assert_trains_to_the_end(trainer, expected)


@pytest.mark.ranks(2)
def test_bad_arguments_are_named_on_every_rank(tmp_path):
    for options, message in [
        ({"save_every": 2}, "needs a directory"),
        ({"checkpoints": tmp_path, "save_every": 0}, "save_every=0"),
        ({"checkpoints": 3}, "3 is not a path"),
        ({"timeout": 0}, "timeout=0"),
        ({"spares": 2}, "spares=2"),
        ({"fits": True}, "fits is a bool"),
        ({"options": {"tp": {"max_cta": 8}}}, "Did you mean 'max_ctas'"),
    ]:
        with pytest.raises(ConfigError, match=message):
            ResilientTrainer(Layout(2), build, **options)
    with pytest.raises(LayoutError, match="ranks 0-3, and this is rank"):
        ResilientTrainer(Layout(4), build)
    with pytest.raises(LayoutError, match=r"repeats \[1\]"):
        ResilientTrainer(Layout(2), build, spares=[1])
    with pytest.raises(LayoutError, match="save_every is 1 on ranks 0 but 2 on ranks 1"):
        ResilientTrainer(Layout(2), build, tmp_path, save_every=1 + dist.get_rank())
    with pytest.raises((ConfigError, LayoutError), match=r"absent\.yaml' cannot be read"):
        ResilientTrainer(Layout(2), build, options=[None, "absent.yaml"][dist.get_rank()])
    with ResilientTrainer(Layout(2), build) as trainer:
        with pytest.raises(ConfigError, match="batches is a list"):
            trainer.train(batches(0), 1)
        with pytest.raises((ConfigError, RecoveryError), match=r"batches\(0\) returned a dict"):
            trainer.train(lambda step: batches(step)[0], 1)
        with pytest.raises((ConfigError, RecoveryError), match="until"):
            trainer.train(batches, 1 + dist.get_rank())


@pytest.mark.newest
@pytest.mark.ranks(2)
def test_gloo_still_needs_aborting():
    group = dist.new_group()
    group.abort()
    dist.all_reduce(torch.zeros(1), group=group)  # once this fails, `abort` is enough
    dist.barrier()
    if dist.get_rank() == 0:
        threading.Timer(0.1, abort_groups, [[group]]).start()
        with pytest.raises(RuntimeError) as caught:
            dist.all_reduce(torch.zeros(1), group=group)
        assert is_from_waiting(caught.value)
    dist.barrier()
