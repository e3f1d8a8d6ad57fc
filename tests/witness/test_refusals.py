"""Bad input raises on every rank, and changes nothing."""

import inspect

import numpy as np
import pytest
import torch
import torch.distributed as dist
from megatron.core.models.gpt import GPTModel

from pgkit import ConfigError, Layout, ProcessGroupCollection
from pgkit.training import train_step, unwrap_model, wrap_model
from pgkit.witness import install_witness
from tests.witness.runs import start, unwrapped


@pytest.mark.newest
@pytest.mark.ranks(2)
def test_install_refuses():
    def refused(model, capacity, message):
        with pytest.raises(ConfigError, match=message):
            install_witness(model, capacity)

    with ProcessGroupCollection.create(Layout(2, pp=2, vpp=2)) as groups:
        chunks, rank = unwrapped(groups), dist.get_rank()
        for capacity in (0, 2**24 + 1, 8.5, True, "eight", [8, None][rank]):
            refused(chunks, capacity, "Give an int from 1 to 16777216")
        refused(chunks, 8 + rank, "capacity is 8 on some ranks and 9 on others")
        refused(chunks[0], 8, "got 1 chunks, and each rank has 2")
        config = chunks[0].config
        config.overlap_moe_expert_parallel_comm = True
        refused(chunks, 8, "overlap_moe_expert_parallel_comm=True.*cannot carry witness_ids")
        config.overlap_moe_expert_parallel_comm = False

        assert install_witness(chunks, np.int64(8)).capacity == 8
        refused(chunks, 8, "has a witness already")
        wrapped = wrap_model(unwrapped(groups))
        refused(wrapped, 8, "too late")
        refused(unwrap_model(wrapped), 8, "too late")


@pytest.mark.ranks(2)
def test_bad_ids_on_one_stage_raise_on_all_before_the_step():
    with ProcessGroupCollection.create(Layout(2, pp=2)) as groups:
        run = start(groups, capacity=8)
        ids, (good,) = run.batch(0, ((2, 16),))
        given = good["witness_ids"]
        for bad, message in (
            (given + 7, "holds 8, and the witness's capacity is 8"),
            (given - 2, "holds -2"),
            (given.T, r"shape \[16, 2\]. Give it that of input_ids, \[2, 16\]"),
            (given[:, :1], r"shape \[2, 1\]"),
            (given[:, 0], "expand_as"),
            (ids, "is of list"),
            (given.float(), "dtype torch.float32"),
        ):
            own = good | {"witness_ids": bad} if groups.pp.rank() == 1 else good
            with pytest.raises(ConfigError, match=f"Microbatch 1 cannot be used.*{message}"):
                train_step(run.model, run.optimizer, [good, own])
        tables = [p for name, p in run.model[0].named_parameters() if "witness" in name]
        for table in tables:
            table.requires_grad_(False)
        with pytest.raises(ConfigError, match="the witness is frozen"):
            run.step([good])
        run.model[0].requires_grad_(True)
        run.step([good])
        assert run.witness.audit(ids).ok


@pytest.mark.ranks(2)
def test_allocate_audit_and_forward_refuse():
    with ProcessGroupCollection.create(Layout(2)) as groups:
        run, rank = start(groups, capacity=8), dist.get_rank()
        for count in (9, -1, 2.5):
            with pytest.raises(ConfigError, match=f"count={count}(, and the witness's| cannot be)"):
                run.witness.allocate(count, optimizer=run.optimizer)
        with pytest.raises(ConfigError, match="optimizer is a NoneType"):
            run.witness.allocate(1, optimizer=None)
        for bad, message in (([8], "holds 8"), ([0.5], "dtype"), (3, "cannot be read")):
            with pytest.raises(ConfigError, match=f"expected_ids.* {message}"):
                run.witness.audit([[], bad][rank])
        assert run.witness.audit({3, 1}).missing == run.witness.audit(np.array([1, 3])).missing

        tokens = torch.zeros(2, 6, dtype=torch.long)
        for bad, message in ((tokens.T, r"shape \[6, 2\].*\[2, 6\]"), (tokens + 8, "holds 8")):
            with groups.activate(), pytest.raises(ConfigError, match=message):
                run.model[0](tokens, tokens, None, witness_ids=bad)

        run.witness.allocate(1 + rank, optimizer=run.optimizer)
        with pytest.raises(ConfigError, match="allocated is 1 on some ranks and 2 on others"):
            run.witness.audit()


@pytest.mark.newest
@pytest.mark.ranks(1)
def test_upstream_still_has_no_hooks():
    with ProcessGroupCollection.create(Layout(1)) as groups:
        optimizer = start(groups).optimizer
    assert not [name for name in dir(optimizer) if name.startswith("register_")]
    assert "self.forward" not in inspect.getsource(GPTModel.build_schedule_plan)
