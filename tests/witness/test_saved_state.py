"""A witness through checkpoints and a Resharder."""

import pytest

from pgkit import Layout, ProcessGroupCollection
from pgkit.checkpoint import CheckpointError, load_checkpoint, save_checkpoint
from pgkit.reshard import Resharder
from pgkit.testing import run_ranks
from pgkit.training import compute_log_probs
from pgkit.witness import StageAudit
from tests import models
from tests.witness.runs import SHAPES, WHOLE_OPTIMIZER, findings, start

CAPACITY = 28


def run_ahead_then_stop(directory):
    """The loader is a batch ahead when the run saves, and the step after the save is lost."""
    with ProcessGroupCollection.create(Layout(4, pp=2, vpp=2)) as groups:
        run = start(groups, capacity=CAPACITY, ddp=models.OVERLAP, **models.BF16)
        first, second, third = (run.batch(step)[1] for step in range(3))
        run.step(first)
        run.step([*second, first[0]])
        save_checkpoint(directory, 2, run.model, run.optimizer)
        run.step(third)
        assert run.witness.audit().missing == []


def restart(directory, layout, options):
    with ProcessGroupCollection.create(layout) as groups:
        run = start(groups, capacity=CAPACITY, num_layers=4, **options)
        load_checkpoint(directory, run.model, run.optimizer)
        audit = run.witness.audit()
        assert (audit.missing, audit.repeated) == (list(range(16, 24)), [0, 1])
        assert len(audit.by_stage) == 2 * layout.pp * (layout.vpp or 1)
        assert all(at == StageAudit(audit.missing, []) for at in audit.by_stage.values())

        ids, batch = run.batch(3)
        assert ids == [24, 25, 26, 27, 0, 1, 2, 3]
        run.step(batch)
        audit = run.witness.audit()
        assert (audit.missing, audit.repeated) == (list(range(16, 24)), [])


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    directory = tmp_path_factory.mktemp("witnessed")
    run_ranks(run_ahead_then_stop, 4, directory)
    return directory


@pytest.mark.parametrize(
    ("layout", "options"),
    [
        pytest.param(Layout(2, pp=2, vpp=2), models.BF16, marks=pytest.mark.newest),
        (Layout(4, pp=4), {"ddp": WHOLE_OPTIMIZER}),
        (Layout(4, tp=2), models.BF16),
    ],
    ids=["vpp", "pp4-fp32", "tp2-dp2"],
)
def test_after_a_restart_the_audit_lists_what_the_loader_ran_ahead_by(saved, layout, options):
    run_ranks(restart, layout.world_size, saved, layout, options)


@pytest.mark.ranks(2)
def test_a_miss_on_one_stage_is_found_at_the_same_depth_on_another_layout(tmp_path):
    with ProcessGroupCollection.create(Layout(2, pp=2)) as groups:
        run = start(groups, num_layers=4)
        ids, batch = run.batch(0, SHAPES[:1])
        if groups.pp.rank() == 0:  # what the second stage sends back is lost
            run.model[0].register_forward_hook(lambda _, args, output: output * 0)
        run.step(batch)
        save_checkpoint(tmp_path, 1, run.model, run.optimizer)
    with ProcessGroupCollection.create(Layout(2, pp=2, vpp=2)) as groups:
        run = start(groups)
        load_checkpoint(tmp_path, run.model, run.optimizer)
        early = [(0, "head"), (0, "tail"), (1, "head"), (1, "tail")]
        assert findings(run.witness.audit()) == dict.fromkeys(early, StageAudit(ids, []))


@pytest.mark.ranks(1)
def test_a_witness_can_be_added_and_dropped_at_a_restart_but_not_resized(tmp_path):
    with ProcessGroupCollection.create(Layout(1)) as groups:
        plain, run, larger = (start(groups, capacity=size) for size in (None, 8, 9))
        plain.step(models.global_batch(0, SHAPES[:1]))
        save_checkpoint(tmp_path, 1, plain.model, plain.optimizer)
        load_checkpoint(tmp_path, run.model, run.optimizer, strict=False)
        ids, batch = run.batch(1, SHAPES[:1])
        assert run.step(batch) == plain.step(batch)
        assert run.witness.audit(ids).ok

        save_checkpoint(tmp_path, 2, run.model, run.optimizer)
        load_checkpoint(tmp_path, plain.model, plain.optimizer, strict=False)
        assert run.step(batch) == plain.step(batch)
        with pytest.raises(CheckpointError, match=r"witness\.v1\..* \(8,\), but here it has \(9,"):
            load_checkpoint(tmp_path, larger.model, larger.optimizer)


@pytest.mark.parametrize("capacities", [(8, None), (None, 8), (8, 9)], ids=str)
@pytest.mark.ranks(2)
def test_a_resharder_moves_the_weights_and_leaves_witnesses_alone(capacities):
    batch = models.global_batch(0, SHAPES[:1])
    with (
        ProcessGroupCollection.create(Layout(2, pp=2, vpp=2)) as one,
        ProcessGroupCollection.create(Layout(2)) as other,
    ):
        source = start(one, capacity=capacities[0])
        target = start(other, capacity=capacities[1], num_layers=4)
        source.step(source.batch(0, SHAPES[:1])[1] if source.witness else batch)
        with Resharder(source.model, target.model) as resharder:
            resharder.run()
        sent, received = (compute_log_probs(run.model, batch)[0] for run in (source, target))
        assert received.equal(sent)
        if target.witness:
            assert target.witness.allocated == 0
