import os

import pytest
import torch
import torch.distributed as dist
from hypothesis import given, settings
from hypothesis import strategies as st
from megatron.core import parallel_state as mpu
from omegaconf import OmegaConf

from pgkit import ConfigError, Layout, LayoutError, ProcessGroupCollection
from pgkit.collections import tuning
from pgkit.collections.options import GroupOptions, read_options
from pgkit.collections.sharing import plan_communicators
from pgkit.layout.roles import ROLES, twin_of
from pgkit.testing import layouts, run_ranks
from tests.collections.helpers import members

pytestmark = pytest.mark.newest
create = ProcessGroupCollection.create
CHOICES = st.sampled_from([{"max_ctas": 4}, {"high_priority": True}, {"timeout": 9}])


@settings(max_examples=40)
@given(
    layouts(12, vary=("tp", "pp", "cp", "ep", "optimizer_instances", "hcp")),
    st.dictionaries(st.sampled_from(list(ROLES)), CHOICES),
)
def test_roles_whose_options_differ_never_share_a_communicator(layout, written):
    options = read_options(written | {"dp": {"gloo": True}, "expt_dp": {"all_gather": True}})
    plans = {rank: plan_communicators(layout, rank, options) for rank in layout.ranks}
    for plan in plans.values():
        for planned in plan:
            assert all(planned in plans[member] for member in planned.ranks)
            for role in set(planned.roles) & ROLES.keys():
                owner = role if role in options.by_role else twin_of(role, layout) or role
                assert planned.options == options.by_role.get(owner, GroupOptions())
            if {"dp_gloo", "expt_dp_ag"} & set(planned.roles):
                assert len(planned.roles) == 1


@pytest.mark.ranks(4)
def test_each_feature_gets_groups_that_work():
    layout = Layout(cp=4, hcp=[2, 2], optimizer_instances=2, dynamic_cp=True, min_dynamic_cp=2)
    options = {"dp_cp": {"gloo": True}, "intra_dp_cp": {"gloo": "true", "all_gather": True}}
    rank = dist.get_rank()
    pair, across = (rank // 2 * 2, rank // 2 * 2 + 1), (rank % 2, rank % 2 + 2)
    with create(layout, options=OmegaConf.create(options)) as groups, groups.activate():
        assert list(map(members, groups.hcp)) == [pair, across]
        sized = {size: members(group) for size, group in groups.dynamic_cp.items()}
        assert sized == {2: pair, 4: (0, 1, 2, 3)}
        assert members(groups.intra_dp_cp) == members(groups.dp_cp_ag) == pair
        assert groups.dp_cp_ag is not groups.intra_dp_cp
        assert members(mpu.get_inter_distributed_optimizer_instance_group()) == across
        assert mpu.get_data_parallel_group_gloo(True, True) is groups.intra_dp_cp_gloo
        assert dist.get_backend(groups.dp_cp_gloo) == "gloo"


@pytest.mark.ranks(2)
def test_a_role_has_its_own_timeout():
    """Its members must also connect within it."""
    with create(Layout(2), timeout=60, options={"dp": {"timeout": "3.5"}}) as groups:
        if dist.get_rank() == 1:
            dist.barrier()
        longer = dist.all_reduce(torch.ones(1), group=groups.dp_cp, async_op=True)
        if dist.get_rank() == 0:
            with pytest.raises(RuntimeError, match=r"(?i)timed out waiting 3500ms"):
                dist.all_reduce(torch.ones(1), group=groups.dp)
            dist.barrier()
        longer.wait()


@pytest.mark.ranks(2)
def test_members_that_differ_or_lack_the_file_all_raise(tmp_path):
    rank = dist.get_rank()
    with pytest.raises(LayoutError, match=r"options\['tp'\] is .*4.* on ranks 0 but .*5"):
        create(Layout(2), options={"tp": {"max_ctas": 4 + rank}})
    (tmp_path / "0.yaml").write_text("tp:\n  max_ctas: 4\n")
    with pytest.raises((LayoutError, ConfigError)[rank], match=r"1\.yaml.* cannot be read"):
        create(Layout(2), options=tmp_path / f"{rank}.yaml")
    create(Layout(2), options=tmp_path / "0.yaml").close()


def test_megatrons_file_gives_what_megatron_reads_from_it(tmp_path):
    written = {"ep_dp": {"max_ctas": 4, "min_ctas": 2, "is_high_priority_stream": True}}
    OmegaConf.save(written, tmp_path / "nccl.yaml")
    (found,) = read_options(str(tmp_path / "nccl.yaml")).by_role.items()
    nccl = (("min_ctas", 2), ("max_ctas", 4))
    assert found == ("expt_dp", GroupOptions(high_priority=True, nccl=nccl))
    if dist.is_nccl_available():
        ours, stock = tuning.nccl_options(found[1]), mpu.get_nccl_options("ep_dp", written)
        assert ours.is_high_priority_stream == stock.is_high_priority_stream
        assert (ours.config.min_ctas, ours.config.max_ctas) == (2, stock.config.max_ctas)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"dpcp": {}}, "Did you mean 'dp_cp'"),
        ({"tp": {"max_cta": 4}}, "Did you mean 'max_ctas'"),
        ({"tp": {"max_ctas": "many"}}, r"options\['tp'\]\['max_ctas'\]='many'"),
        ({"tp": {"backend": "glo"}}, "backend='glo'"),
        ({"tp": {"gloo": True}}, "is only for"),
        ({"tp": "gloo"}, r"options\['tp'\] is a str"),
        ({"ep_dp": {}, "expt_dp": {}}, "both 'ep_dp' and 'expt_dp'"),
        ({"dp": {"sharp": True}, "tp": {"sharp": True}}, "Keep one"),
        (["tp"], "options is a list"),
    ],
)
def test_a_bad_option_is_named(options, message):
    with pytest.raises(ConfigError, match=message):
        read_options(options)


def test_the_communicator_with_sharp_is_made_first():
    plan = plan_communicators(Layout(4, tp=2), 0, read_options({"dp_cp": {"sharp": True}}))
    assert plan[0].roles[0] == "dp_cp"
    assert not any(planned.options.sharp for planned in plan[1:])


def tuned_on_nccl():
    options = {"tp": {"max_ctas": 4, "high_priority": True}, "dp_cp": {"sharp": True, "gloo": True}}
    with create(Layout(tp=2, dynamic_cp=True), options=options) as groups:
        held = groups.tp._get_backend(groups.device).options
        assert (held.config.max_ctas, held.is_high_priority_stream) == (4, True)
        dist.all_reduce(total := torch.ones(1, device=groups.device), group=groups.tp)
        assert (total.item(), dist.get_backend(groups.dp_cp_gloo)) == (2, "gloo")
    assert "NCCL_COLLNET_ENABLE" not in os.environ


@pytest.mark.cuda
def test_nccl_gets_its_options():
    run_ranks(tuned_on_nccl, 2, backend="nccl")


def test_two_roles_cannot_both_have_the_one_group_for_gathers():
    with pytest.raises(ConfigError, match="also given for dp_cp"):
        read_options({"dp_cp": {"all_gather": True}, "intra_dp_cp": {"all_gather": True}})
