"""Several instances of the distributed optimizer, through every feature that meets them."""

import pytest
import torch
import torch.distributed as dist

from pgkit import ConfigError, GroupError, Layout, ProcessGroupCollection
from pgkit.checkpoint import load_checkpoint, save_checkpoint
from pgkit.collections.collection import state_of
from pgkit.reshard import Resharder
from tests.models import BF16, MOE, OVERLAP, build, full_weights, global_batch, train
from tests.reshard.sides import bare

create = ProcessGroupCollection.create
TWO = {"optimizer_instances": 2}


def batches(step):
    return global_batch(step, ((1, 8),) * 4)


def alone(steps, **options):
    with create(Layout(ranks=[dist.get_rank()])) as groups:
        return train(*build(groups, **options), groups, steps, batches)


@pytest.mark.slow
@pytest.mark.newest
@pytest.mark.ranks(4, timeout=300)
def test_training_gives_the_single_rank_answer():
    expected = alone(range(3), **MOE)
    for layout, ddp in (
        (Layout(4, **TWO), OVERLAP),
        (Layout(4, ep=2, **TWO), None),
        (Layout(4, tp=2, expt_tp=1, **TWO), None),
        (Layout(4, pp=2, **TWO), None),
        (Layout(cp=4, hcp=[2, 2], dynamic_cp=True, **TWO), None),
        (Layout(4, optimizer_instances=4), {"use_distributed_optimizer": False}),
    ):
        with create(layout) as groups:
            got = train(*build(groups, ddp=ddp, **MOE), groups, range(3), batches)
        torch.testing.assert_close(got, expected, rtol=1e-5, atol=0, msg=f"{layout}: {got}")


@pytest.mark.slow
@pytest.mark.newest
@pytest.mark.ranks(4, timeout=300)
def test_a_checkpoint_moves_between_numbers_of_instances(tmp_path):
    expected, got = alone(range(4), **MOE), []
    steps = (
        Layout(4, **TWO),
        Layout(4, ep=2),
        Layout(4, ep=2, **TWO),
        Layout(4, optimizer_instances=4),
    )
    for step, layout in enumerate(steps):
        with create(layout) as groups:
            model, optimizer = build(groups, seed=7 + step, **MOE)
            if step:
                assert load_checkpoint(tmp_path, model, optimizer).optimizer_restored
            got += train(model, optimizer, groups, [step], batches)
            save_checkpoint(tmp_path, step + 1, model, optimizer)
    torch.testing.assert_close(got, expected, rtol=1e-5, atol=0)


@pytest.mark.ranks(4)
def test_weights_move_out_of_instances_and_into_their_masters():
    with create(Layout(4, **TWO)) as groups, create(Layout(tp=4)) as other:
        (model, optimizer), source = build(groups, **BF16), bare(other, seed=3, **BF16)
        with Resharder(source, model) as resharder:
            resharder.run()
        moved = train(model, optimizer, groups, range(2), batches)
        assert moved == train(*build(groups, seed=3, **BF16), groups, range(2), batches)
        with Resharder(model, source) as resharder:
            resharder.run()
        trained = full_weights(model, groups)
        torch.testing.assert_close(full_weights(source, other), trained, rtol=0, atol=0)


@pytest.mark.ranks(4)
@pytest.mark.parametrize(
    ("layout", "options", "message"),
    [
        (Layout(4, **TWO), {"ddp": {"num_distributed_optimizer_instances": 1}}, "made for 2"),
        (Layout(4, expt_optimizer_instances=2), {}, "expt_optimizer_instances"),
        (Layout(4, tp=2, expt_tp=1, order="dp-tp", **TWO), {}, "gradients of different weights"),
        (Layout(pp=4, embd_stages=[0]), {"tied": True}, r"embd_stages=\(0,\)"),
        (Layout(4, gtp_remat=2), {}, "gtp_remat"),
    ],
)
def test_what_would_train_wrongly_is_refused(layout, options, message):
    with create(layout) as groups, pytest.raises(ConfigError, match=message):
        build(groups, **options)


@pytest.mark.ranks(4)
def test_borrowed_groups_of_several_instances_get_no_defaults_of_one():
    def borrowed(groups, *left_out, layout=None):
        roles = {role: g for role, g in state_of(groups).roles.items() if role not in left_out}
        return ProcessGroupCollection(layout=layout, **roles)

    expected = alone(range(1))
    with create(Layout(4, **TWO)) as two, create(Layout(4)) as one:
        with borrowed(two) as groups:
            got = train(*build(groups), groups, range(1), batches)
        torch.testing.assert_close(got, expected, rtol=1e-5, atol=0)
        inner = ("intra_dp_cp", "intra_expt_dp")
        for left_out in (inner, ("inter_dist_opt",), (*inner, "inter_dist_opt")):
            with (
                borrowed(two, *left_out) as groups,
                pytest.raises(GroupError, match=r"int(ra|er)_"),
            ):
                build(groups)
        with pytest.raises(GroupError, match="instances disagree"):
            borrowed(one, layout=Layout(4, **TWO))
